// Runs the dialog that confirms and posts an override. It names the route, since cards can move.

const byId = (id) => document.getElementById(id);
const token = encodeURIComponent(new URLSearchParams(location.search).get("token"));
const dialog = document.querySelector("dialog");
const fields = dialog.querySelector("form").elements;
let targetServerId, onlyId, onlyPlace, cardLimit, noticeTimer;

// `only` is a listed override, for a reset that drops that one and no other.
// `limit` is a card's cap: its pattern, its number, and whether that is for all servers together.
function openOverrideDialog(server, route, action, { limit, only } = {}) {
  [targetServerId, onlyId, onlyPlace, cardLimit] = [server.id, only?.id, server.overrides.indexOf(only), limit];
  dialog.querySelector("form").reset();
  dialog.querySelector("h2").textContent = `Override: ${metrics.isFleet ? "every server" : server.label}`;
  byId("only").textContent = only ? `Drop only this override: ${only.text}` : "";
  byId("only").hidden = !only;
  byId("kind-field").hidden = fields.route.readOnly = Boolean(only);
  fields.route.value = route;
  fields.kind.value = action;
  fields.cap.value = limit?.cap ?? "";
  byId("refusal").textContent = "";
  showFieldsForAction();
  dialog.showModal();
  (!route ? fields.route : action === "set" ? fields.cap : byId("apply")).focus();
  if (route && action === "set") fields.cap.select();
}

function showFieldsForAction() {
  byId("cap-field").hidden = fields.cap.disabled = fields.kind.value !== "set";
  byId("lasting-field").hidden = fields.kind.value === "reset";
  showWhatCapCovers();
}

function showWhatCapCovers() {
  const isKnown = cardLimit?.pattern === fields.route.value;
  const isForAll = isKnown && cardLimit.isForAll;
  const servers = counted(metrics.running, "server");
  const covers = isForAll ? "all servers together" : metrics.isFleet ? `each of ${servers}` : "all of this server's workers";
  byId("cap-covers").textContent = `Requests at once, on ${covers}`;
  const total = metrics.isFleet && !isForAll && fields.cap.valueAsNumber * metrics.running;
  const unless = isKnown ? "" : ", unless this rule has a cap for all servers together";
  byId("cap-total").textContent = total ? `${total} in all${unless}` : "";
}

function showNotice({ message, warnings }) {
  const notice = byId("notice");
  notice.textContent = [message, ...warnings.map((each) => `Warning: ${each}`)].join("\n");
  notice.hidden = false;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (notice.hidden = true), warnings.length ? 20000 : 5000);
}

async function applyOverride(event) {
  event.preventDefault();
  const action = fields.kind.value;
  const override = {
    server: targetServerId,
    route: fields.route.value,
    action,
    lasting: (action !== "reset" && fields.lasting.value) || null,
    settings: action === "set" ? { max_concurrency: fields.cap.valueAsNumber } : onlyId ? { only: onlyId } : {},
  };
  let result;
  try {
    const options = { method: "POST", body: JSON.stringify(override), signal: AbortSignal.timeout(10000) };
    result = await (await fetch(`overrides?token=${token}`, options)).json();
  } catch {
    result = { error: "The dashboard did not answer, so the change may not have been made." };
  }
  byId("refusal").textContent = result.error ?? "";
  if (result.error) return;
  dialog.close();
  showNotice(result);
}

fields.kind.addEventListener("change", showFieldsForAction);
dialog.addEventListener("input", showWhatCapCovers);
// The button that opened the dialog may have gone meanwhile, with its override.
dialog.addEventListener("close", () => {
  if (onlyId && !byId("controls").contains(document.activeElement)) focusOverride(onlyPlace);
});
dialog.querySelector("form").addEventListener("submit", applyOverride);
byId("cancel").addEventListener("click", () => dialog.close());
