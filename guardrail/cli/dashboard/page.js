// Polls the metrics and draws the page. Text from a server is only ever inserted as text, not HTML.

const MAX_CARDS = 40;
const MAX_NAMES = 6;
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

let metrics = { tick: 0, servers: [] };
let server;
let points = new Map();
const cards = new Map();

const routeKey = (owner, route) => `${owner.id} ${route.pattern}`;
const counted = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const formatTime = (at) => new Date(at * 1000).toLocaleTimeString("en-GB");
const isRequests = (route) => !route.pattern.startsWith("dependency:");
// The server being watched is kept in the address, so that a reload shows the same one.
const chosenId = () => new URLSearchParams(location.search).get("server");

function choose(id) {
  const url = new URL(location);
  url.searchParams.set("server", id);
  history.replaceState(null, "", url);
}

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

function show(id, text) {
  byId(id).hidden = !text;
  setText(byId(id), text ?? "");
}

// Moves the other children around the one that has the focus, which a move would take from it.
function setChildren(parent, nodes) {
  for (const child of [...parent.children]) if (!nodes.includes(child)) child.remove();
  if (nodes.every((node, i) => node === parent.children[i])) return;
  const focused = nodes.findIndex((node) => node.contains(document.activeElement));
  if (focused < 0) return parent.replaceChildren(...nodes);
  nodes[focused].before(...nodes.slice(0, focused));
  nodes[focused].after(...nodes.slice(focused + 1));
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
      route.points = [...(points.get(routeKey(each, route)) ?? []), ...route.points]
        .filter((point) => point.tick > update.tick - update.kept);
      kept.set(routeKey(each, route), route.points);
    }
  }
  for (const key of cards.keys()) if (!kept.has(key)) cards.delete(key);
  [metrics, points] = [update, kept];
}

// Returns how many ticks the charts show, which grows in steps with the history.
function ticksShown() {
  const oldest = Math.min(metrics.tick, ...server.routes.map((route) => route.points[0]?.tick ?? metrics.tick));
  return Math.min(metrics.kept, Math.ceil((metrics.tick - oldest + 1) / MIN_TICKS) * MIN_TICKS);
}

// Renders a legend of the chart's colours for refusals, with each reason's total.
function reasonTotals(title, totals) {
  const parts = Object.keys(REASONS).filter((reason) => totals[reason]).map((reason) =>
    element("span", { title: reason },
      element("i", { className: `key refused ${reason}` }),
      element("b", {}, totals[reason].toLocaleString("en")), ` ${REASONS[reason]}`));
  return parts.length ? [element("span", { className: "quiet" }, title), ...parts] : [];
}

function drawSummary(view) {
  const { problems, overrides } = server;
  const routes = server.routes.filter(isRequests);
  const headline = server.absence ? "This server is not running"
    : problems.map((each) => each.text).join(" · ") || "Nothing refused or failing";
  const names = [...new Set(problems.flatMap((each) => each.names))];
  const details = [
    server.covers,
    names.slice(0, MAX_NAMES).join(", ") + (names.length > MAX_NAMES ? ", …" : "") || counted(routes.length, "route"),
    ...(overrides.length ? [`${counted(overrides.length, "override")} in force`] : []),
  ];
  byId("summary").dataset.tone = server.absence ? "bad" : problems[0]?.tone ?? "good";
  setText(byId("verdict").children[0], headline);
  setText(byId("verdict").children[1], server.absence ? "" : details.join(" · "));
  document.title = `${headline} · ${server.label}`;
  for (const outcome of OUTCOMES) {
    byId(outcome).textContent = formatRate(sum(routes.map((route) => rateOf(captionPoint(route.points, view), outcome))));
  }
  const totals = Object.fromEntries(Object.keys(REASONS).map((reason) =>
    [reason, sum(routes.map((route) => route.refusals[reason] ?? 0))]));
  const overloaded = element("span", {}, element("i", { className: "key overloaded" }),
    `overloaded for ${view.overloadedAt.length} s of the charts' ${view.ticks}`);
  const isAll = Object.keys(REASONS).every((reason) => totals[reason] === (server.refusedEver[reason] ?? 0));
  byId("totals").replaceChildren(
    ...reasonTotals(`Refused in ${server.period}:`, totals),
    ...(view.overloadedAt.length ? [overloaded] : []),
    ...(isAll ? [] : reasonTotals(`Refused ${server.since}:`, server.refusedEver)));
  byId("totals").hidden = !byId("totals").children.length;
  byId("in-flight").textContent = server.inFlight;
  byId("queued").textContent = server.queued;
  show("gaps", server.gaps.join(" "));
  for (const id of ["stale-rules", "blind", "redis-down", "unknown-routes"]) show(id, server.warnings[id]);
}

function newCard() {
  const card = byId("route").content.firstElementChild.cloneNode(true);
  card.querySelector(".actions").addEventListener("click", ({ target: { dataset: { action } } }) => {
    const { pattern, limitButton: limit } = card.route;
    if (action) openOverrideDialog(server, action === "set" ? limit.pattern : pattern, action, { limit });
  });
  for (const svg of card.querySelectorAll("svg")) {
    const point = (event) => {
      const { left, width } = svg.getBoundingClientRect();
      card.hoverFraction = event && Math.min(0.999, Math.max(0, (event.clientX - left) / width));
      drawCharts(card, card.view);
    };
    svg.addEventListener("pointerdown", point);
    svg.addEventListener("pointermove", point);
    // A finger leaves as soon as it is lifted, so its choice stays until a tap elsewhere.
    svg.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && point(null));
  }
  return card;
}

function drawCharts(card, view) {
  const hoveredTick = card.hoverFraction == null ? null : view.first + Math.floor(card.hoverFraction * view.ticks);
  drawRequests(card.querySelector(".requests"), card.route.points, { ...view, hoveredTick });
  drawLatency(card.querySelector(".latency"), card.route.points, { ...view, hoveredTick });
}

// Shows the requests in flight against the cap that has least room, or the adaptive limit.
function drawLoad(part, { cap, adaptiveLimit, isIsolated, inFlight, queued }) {
  const isAdaptive = adaptiveLimit && (!cap || adaptiveLimit - inFlight < cap.limit - cap.inFlight);
  const [taken, limit] = isAdaptive ? [inFlight, adaptiveLimit] : [cap?.inFlight, cap?.limit];
  let text = !limit ? "no cap" : isAdaptive ? `of ${limit} (${isIsolated ? "isolated" : "adaptive"})`
    : cap.isShared ? `here; ${taken} of ${limit} in the cap of ${cap.name}` : `of ${limit}`;
  if (!isAdaptive && cap?.covers) text += `, ${cap.covers}`;
  part(".in-flight").textContent = inFlight;
  part(".limit").textContent = text + (queued ? `, ${queued} queued` : "");
  part(".meter").hidden = !limit;
  part(".meter").classList.toggle("full", taken >= limit);
  part(".meter i").style.width = `${Math.min(100, (100 * taken) / limit)}%`;
}

function drawCard(route, view) {
  const key = routeKey(server, route);
  if (!cards.has(key)) cards.set(key, newCard());
  const card = Object.assign(cards.get(key), { route, view });
  const part = (selector) => card.querySelector(selector);
  const [state, tone] = STATES[route.state];
  const badge = route.state === "open" ? `Open, probes in ${Math.ceil(route.retryIn)} s` : state;
  card.dataset.tone = route.tone;
  setText(part("h3"), route.name);
  part(".badge").dataset.tone = route.scope === "shadow" ? "none" : tone;
  setText(part(".badge"), route.scope ? `${badge} (${route.scope})` : badge);
  part(".actions").hidden = !route.canOverride;
  part(".reasons").replaceChildren(...reasonTotals(`Refused in ${server.period}:`, route.refusals));
  setText(part(".why"), route.notes.join("\n"));
  drawLoad(part, route);
  drawCharts(card, view);
  return card;
}

function drawRoutes(view) {
  const filter = byId("filter").value.trim().toLowerCase();
  const byRank = (a, b) => a.rank.map((each, i) => each - b.rank[i]).find(Boolean) ?? 0;
  const hasFocus = (route) => cards.get(routeKey(server, route))?.contains(document.activeElement);
  const matching = server.routes.filter((route) => route.name.toLowerCase().includes(filter));
  const shown = matching.sort(byRank).filter((route, place) => place < MAX_CARDS || hasFocus(route));
  const all = server.routes.length;
  byId("shown").textContent = shown.length < all ? `${shown.length} of ${all}, troubled first` : "troubled first";
  setChildren(byId("routes"), shown.map((route) => drawCard(route, view)));
}

// Renders a list whose items each have a name and a text, and may get a button.
function drawList(id, items, buttonOf) {
  const seen = new Map();
  const numbered = items.map((each) => {
    const key = `${each.id} ${each.name}`;
    seen.set(key, (seen.get(key) ?? 0) + 1);
    return { ...each, key: `${key} ${seen.get(key)}` };
  });
  renderList(byId(id), numbered, (each) => each.key, (each) =>
    element("li", {}, element("code", {}, each.name), element("span", { className: "quiet" }), ...(buttonOf ? [buttonOf(each)] : [])),
  ).forEach((node, index) => setText(node.children[1], items[index].text));
}

// When the override that has the focus ends, the focus goes to its neighbour, or else to Add.
function drawOverrides() {
  const list = byId("overrides");
  const place = [...list.children].findIndex((node) => node.contains(document.activeElement));
  drawList("overrides", server.overrides, ({ id, route }) => element("button", {
    onclick: () => openOverrideDialog(server, route, "reset", { only: server.overrides.find((each) => each.id === id) }),
  }, "Reset"));
  if (place >= 0 && !list.contains(document.activeElement)) focusOverride(place);
}

function focusOverride(place) {
  const buttons = byId("overrides").querySelectorAll("button");
  (buttons[Math.min(place, buttons.length - 1)] ?? byId("new-override")).focus();
}

function drawLists() {
  drawOverrides();
  setText(byId("since"), server.since);
  for (const id of ["members", "incidents", "limits"]) drawList(id, server[id]);
  byId("fleet").hidden = !server.members.length;
  renderList(byId("transitions"), server.transitions, JSON.stringify, ({ at, route, state, cause }) => {
    const item = element("li", {},
      element("code", {}, route),
      element("time", { className: "quiet" }, formatTime(at)),
      element("p", { className: "quiet" }, element("b", {}, STATES[state][0]), ` · ${cause}`));
    item.dataset.tone = STATES[state][1];
    return item;
  });
}

function drawChoice() {
  const choice = byId("server");
  if (!chosenId() && metrics.servers.length) choose((metrics.servers.find((each) => !each.absence) ?? metrics.servers[0]).id);
  server = metrics.servers.find((each) => each.id === chosenId());
  const unknown = server || !chosenId() ? [] : [{ id: chosenId(), label: "The chosen server", absence: "unknown" }];
  const options = [...metrics.servers, ...unknown];
  renderList(choice, options, (each) => each.id, (each) => new Option("", each.id))
    .forEach((option, i) => setText(option, options[i].label + (options[i].absence ? " (not running)" : "")));
  choice.value = chosenId();
  choice.hidden = options.length < 2;
  const absence = server ? server.absence && `${server.label} is not running (${server.absence}).` : unknown.length && "The chosen server is not running.";
  show("absence", absence ? `${absence}${metrics.isFleet ? "" : " This page returns to it with its first request after a restart."}` : null);
  const workers = server ? counted(server.workers, "worker") : "";
  byId("label").textContent = server && choice.hidden ? `${server.label} · ${workers}` : workers;
}

function draw() {
  drawChoice();
  const main = document.querySelector("main");
  main.hidden = !server;
  main.inert = Boolean(server?.absence);
  byId("updated").textContent = `Updated ${formatTime(metrics.at)}`;
  const { at, lost } = server?.restart ?? {};
  const losses = lost?.length ? `It lost ${counted(lost.length, "override")}: ${lost.join(", ")}.` : "It had no overrides to lose.";
  show("restart", at && `The server restarted at about ${formatTime(at)}, so its counts and breakers began afresh. ${losses}`);
  if (!server) return;
  const ticks = ticksShown();
  const first = metrics.tick - ticks + 1;
  const view = { ticks, first, overloadedAt: server.overloadedAt.filter((tick) => tick >= first) };
  drawSummary(view);
  drawRoutes(view);
  drawLists();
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
    problem = Date.now() - changedAt > STALE_AFTER_SECONDS * 1000 ? update.problem ?? "These figures are no longer updated." : update.problem;
  } catch (error) {
    console.warn(error);
    problem = "The dashboard command does not answer, so these figures are old. If it was restarted, use its new link.";
  }
  show("problem", server?.absence && !metrics.isFleet && problem === metrics.problem ? null : problem);
  if (!byId("problem").hidden) document.title = "No figures · guardrail";
  document.querySelector("main").classList.toggle("stale", Boolean(problem || server?.absence));
  setTimeout(poll, 300);
}

byId("server").addEventListener("change", ({ target }) => {
  choose(target.value);
  draw();
});
byId("filter").addEventListener("input", draw);
byId("new-override").addEventListener("click", () => openOverrideDialog(server, "", "open"));
document.addEventListener("pointerdown", ({ target }) => {
  for (const card of cards.values()) if (!(card.contains(target) && target.closest("svg"))) card.hoverFraction = null;
});
poll();
