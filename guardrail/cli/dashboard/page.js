// Polls the metrics and draws the page. Text from a server is only ever inserted as text, not HTML.

const MAX_CARDS = 40;
const MIN_TICKS = 30;
const STALE_AFTER_SECONDS = 10;
const STATES = {
  closed: ["Closed", "good"],
  open: ["Open", "bad"],
  half_open: ["Half-open", "warn"],
  forced_open: ["Forced open", "bad"],
  forced_closed: ["Forced closed", "warn"],
  null: ["No breaker", "none"],
};
const REASONS = {
  concurrency: "at its cap",
  queue_full: "queue is full",
  queue_timeout: "waited too long",
  overload: "overloaded",
  circuit_open: "breaker is open",
  rate_limit: "rate limit",
  client_concurrency: "one client's cap",
};

let metrics = { tick: 0, servers: [] };
let server;
let points = new Map();
const cards = new Map();

const routeKey = (owner, route) => `${owner.id} ${route.pattern}`;
const counted = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const formatTime = (at) => new Date(at * 1000).toLocaleTimeString("en-GB");
const isOpen = (route) => ["open", "forced_open", "half_open"].includes(route.state);
const latestRate = (route, outcome) => route.points.at(-1)?.[outcome] ?? 0;
const servesNothing = (route) => latestRate(route, "ignored") && !latestRate(route, "served");

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Replaces the children only if they differ, so that focus, clicks and selections survive an update.
function setChildren(parent, nodes) {
  const same = nodes.length === parent.children.length && nodes.every((n, i) => n === parent.children[i]);
  if (!same) parent.replaceChildren(...nodes);
}

// Renders one child for each item, reusing the existing child that has the same key.
function renderList(parent, items, keyOf, make) {
  const old = new Map([...parent.children].map((node) => [node.key, node]));
  const nodes = items.map((item) => {
    const key = keyOf(item);
    return old.get(key) ?? Object.assign(make(item), { key });
  });
  setChildren(parent, nodes);
  return nodes;
}

// Appends an update's chart points to those held, and forgets the routes that are gone.
function mergeMetrics(update) {
  const kept = new Map();
  for (const each of update.servers) {
    for (const route of each.routes) {
      route.points = [...(points.get(routeKey(each, route)) ?? []), ...route.points].slice(-update.kept);
      kept.set(routeKey(each, route), route.points);
    }
  }
  for (const key of cards.keys()) if (!kept.has(key)) cards.delete(key);
  [metrics, points] = [update, kept];
}

function toneOf(route) {
  if (isOpen(route)) return STATES[route.state][1];
  if (latestRate(route, "failed")) return "bad";
  return latestRate(route, "refused") || servesNothing(route) ? "warn" : "none";
}

function drawSummary() {
  const open = server.routes.filter(isOpen);
  const failing = server.routes.filter((route) => latestRate(route, "failed"));
  const refusing = server.routes.filter((route) => latestRate(route, "refused"));
  const unserved = server.routes.filter(servesNothing);
  const total = (outcome) => server.routes
    .filter((route) => !route.pattern.startsWith("dependency:"))
    .reduce((sum, route) => sum + latestRate(route, outcome), 0);
  const [, tone, headline, affected] = [
    [!server.workers, "bad", "No worker is alive", []],
    [open.length, "bad", `${counted(open.length, "breaker")} open`, open],
    [server.overloaded, "bad", `${counted(server.overloaded, "worker")} overloaded`, refusing],
    [failing.length, "bad", `${counted(failing.length, "route")} failing`, failing],
    [refusing.length, "warn", `${counted(refusing.length, "route")} refusing`, refusing],
    [unserved.length, "warn", `${counted(unserved.length, "route")} serving nothing`, unserved],
    [true, "good", "Nothing refused or failing", []],
  ].find(([applies]) => applies);
  byId("summary").dataset.tone = tone;
  const [heading, detail] = byId("verdict").children;
  heading.textContent = headline;
  const names = affected.map((route) => route.name).join(", ") || counted(server.routes.length, "route");
  const { length: overrides } = server.overrides;
  detail.textContent = overrides ? `${names} · ${counted(overrides, "override")} in force` : names;
  document.title = `${headline} · ${server.label}`;
  for (const outcome of OUTCOMES) byId(outcome).textContent = formatRate(total(outcome));
  byId("in-flight").textContent = server.inFlight;
  byId("stale-rules").hidden = !server.staleRules;
  byId("blind").hidden = !server.blind;
  byId("blind").firstChild.textContent = counted(server.blind, "worker");
  byId("redis-down").hidden = !server.redisDown;
  byId("queued").textContent = server.queued;
}

function newCard() {
  const card = byId("route").content.firstElementChild.cloneNode(true);
  card.querySelector(".actions").addEventListener("click", ({ target: { dataset: { action } } }) => {
    const { pattern, capOwner, cap } = card.route;
    if (action) openOverrideDialog(server, action === "set" ? capOwner : pattern, action, cap);
  });
  for (const svg of card.querySelectorAll("svg")) {
    const hover = (fraction) => {
      card.hoverFraction = fraction;
      drawCharts(card);
    };
    svg.addEventListener("pointermove", (event) => {
      const { left, width } = svg.getBoundingClientRect();
      hover(Math.min(0.999, Math.max(0, (event.clientX - left) / width)));
    });
    svg.addEventListener("pointerleave", () => hover(null));
  }
  return card;
}

function drawCharts(card) {
  const longest = Math.max(MIN_TICKS, ...server.routes.map((route) => route.points.length));
  const ticks = Math.ceil(longest / MIN_TICKS) * MIN_TICKS;
  const first = metrics.tick - ticks + 1;
  const hoveredTick = card.hoverFraction == null ? null : first + Math.floor(card.hoverFraction * ticks);
  drawRequests(card.querySelector(".requests"), card.route.points, { first, ticks, hoveredTick });
  drawLatency(card.querySelector(".latency"), card.route.points, { first, ticks, hoveredTick });
}

// Says why a route's breaker is open, or why it refuses requests.
function statusMessage(route) {
  if (route.state === "forced_open") return "Opened by an override";
  const opening = server.transitions.find((each) => each.route === route.name && each.state === "open");
  if (isOpen(route) && opening) return `Opened at ${formatTime(opening.at)}: ${opening.cause}`;
  if (route.reasons.length) return `Refusing: ${route.reasons.map((r) => REASONS[r] ?? r).join(", ")}`;
  return route.shadowRefused ? `Shadow mode would have refused ${route.shadowRefused}` : "";
}

function drawCard(route) {
  const key = routeKey(server, route);
  if (!cards.has(key)) cards.set(key, newCard());
  const card = Object.assign(cards.get(key), { route });
  const part = (selector) => card.querySelector(selector);
  const [state, tone] = STATES[route.state];
  const limit = Math.min(route.cap ?? Infinity, route.adaptiveLimit ?? Infinity);
  const limitText = limit === Infinity ? "no cap" : `of ${limit}${limit === route.cap ? "" : " (adaptive)"}`;
  card.dataset.tone = toneOf(route);
  if (part("h3").textContent !== route.name) part("h3").textContent = route.name;
  part(".badge").dataset.tone = tone;
  part(".badge").textContent = route.state === "open" ? `Open, probes in ${Math.ceil(route.retryIn)} s` : state;
  part(".actions").hidden = !route.canOverride;
  part(".in-flight").textContent = route.inFlight;
  part(".limit").textContent = limitText + (route.queued ? `, ${route.queued} queued` : "");
  part(".meter").hidden = limit === Infinity;
  part(".meter").classList.toggle("full", route.inFlight >= limit);
  part(".meter i").style.width = `${Math.min(100, (100 * route.inFlight) / limit)}%`;
  part(".why").textContent = statusMessage(route);
  drawCharts(card);
  return card;
}

function drawRoutes() {
  const filter = byId("filter").value.trim().toLowerCase();
  // Ranked by the whole chart, not by the last second, so that cards do not jump about.
  const rank = (route) => {
    if (isOpen(route) || route.points.some(isOpen)) return 0;
    if (route.points.some((point) => point.refused || point.failed || point.ignored)) return 1;
    return route.points.some((point) => point.served) ? 2 : 3;
  };
  const matching = server.routes.filter((route) => route.name.toLowerCase().includes(filter));
  const shown = matching.sort((a, b) => rank(a) - rank(b)).slice(0, MAX_CARDS);
  const all = server.routes.length;
  byId("shown").textContent = shown.length < all ? `${shown.length} of ${all}` : "troubled first";
  setChildren(byId("routes"), shown.map(drawCard));
}

function drawOverridesAndTransitions() {
  const overrides = server.overrides.map((each, index) => ({ ...each, index }));
  renderList(byId("overrides"), overrides, (each) => `${each.index} ${each.route}`, ({ route }) =>
    element("li", {},
      element("code", {}, route),
      element("span", { className: "quiet" }),
      element("button", { onclick: () => openOverrideDialog(server, route, "reset") }, "Reset")),
  ).forEach((item, index) => (item.children[1].textContent = overrides[index].effect));
  renderList(byId("transitions"), server.transitions, JSON.stringify, ({ at, route, state, cause }) => {
    const item = element("li", {},
      element("code", {}, route),
      element("time", { className: "quiet" }, formatTime(at)),
      element("p", { className: "quiet" }, element("b", {}, STATES[state][0]), ` · ${cause}`));
    item.dataset.tone = STATES[state][1];
    return item;
  });
}

function draw() {
  const choice = byId("server");
  const chosen = choice.value;
  // A server that is seen in the middle of its start has no name yet.
  renderList(choice, metrics.servers, (each) => `${each.id} ${each.label}`, (each) => new Option(each.label, each.id));
  server = metrics.servers.find((each) => each.id === chosen) ?? metrics.servers[0];
  choice.hidden = metrics.servers.length < 2;
  document.querySelector("main").hidden = !server;
  byId("updated").textContent = `Updated ${formatTime(metrics.at)}`;
  byId("label").textContent = "";
  if (!server) return;
  choice.value = server.id;
  const workers = counted(server.workers, "worker") + (server.overloaded ? `, ${server.overloaded} overloaded` : "");
  byId("label").textContent = choice.hidden ? `${server.label} · ${workers}` : workers;
  drawSummary();
  drawRoutes();
  drawOverridesAndTransitions();
}

let changedAt = Date.now();
async function poll() {
  let problem;
  try {
    const url = `figures?token=${token}&after=${metrics.tick}`;
    const update = await (await fetch(url, { signal: AbortSignal.timeout(5000) })).json();
    if (update.tick !== metrics.tick) {
      changedAt = Date.now();
      mergeMetrics(update);
      draw();
    }
    problem = Date.now() - changedAt > STALE_AFTER_SECONDS * 1000 ? "These figures are no longer updated." : update.problem;
  } catch (error) {
    console.warn(error);
    problem = "The dashboard command does not answer, so these figures are old. If it was restarted, use its new link.";
  }
  byId("problem").hidden = !problem;
  byId("problem").textContent = problem ?? "";
  if (problem) document.title = "No figures · guardrail";
  document.querySelector("main").classList.toggle("stale", Boolean(problem));
  setTimeout(poll, 300);
}

byId("server").addEventListener("change", draw);
byId("filter").addEventListener("input", drawRoutes);
byId("new-override").addEventListener("click", () => openOverrideDialog(server, "", "open"));
poll();
