// This refreshes the page's live part, and keeps the visitor's place. Everything else works without a script.
const EVERY = 5000;
const SOON = 1000; // while something is counted, searched or done
const LATE = 8000; // an answer that takes longer leaves the page marked as out of date
const GIVE_UP = 60000;
const NOTICE_LASTS = 6000;
const FOCUSABLE = "a, button, summary, pre";

const address = new URL(location.href);
address.searchParams.delete("token"); // it is in a cookie by now
history.replaceState(null, "", address);

const main = document.getElementById("main");
const live = document.getElementById("live");
const stale = document.getElementById("stale");
const wanted = document.getElementById("refresh");

// --- Keeping the place

// The same control has the same name on the next version of the page. Pause and Resume of one queue share theirs.
function nameOf(control) {
  if (control.dataset.place) return control.dataset.place;
  if (control.hasAttribute("href")) return control.getAttribute("href");
  return control.outerHTML;
}

function controlNamed(name) {
  return [...main.querySelectorAll(FOCUSABLE)].find((control) => nameOf(control) === name);
}

function placeOf(control) {
  return control && { name: nameOf(control), top: control.getBoundingClientRect().top };
}

// Bring a control back to where it was on the screen, even if the page is too short to scroll that far.
function restore(place) {
  const control = place && controlNamed(place.name);
  main.style.paddingTop = document.body.style.minHeight = "";
  if (!control) return;
  const target = control.getBoundingClientRect().top + scrollY - place.top;
  if (target < 0) {
    main.style.paddingTop = `${parseFloat(getComputedStyle(main).paddingTop) - target}px`;
  } else if (target >= 1) {
    document.body.style.minHeight = `${target + innerHeight}px`;
  }
  scrollTo(0, Math.max(target, 0));
}

// An action leads back to this page, perhaps by way of a confirmation.
document.addEventListener("submit", ({ submitter }) => {
  if (!submitter?.dataset.place) return;
  sessionStorage.setItem("unijob", JSON.stringify({ path: location.pathname, scrollY, ...placeOf(submitter) }));
});

function returnToTheButton() {
  const place = JSON.parse(sessionStorage.getItem("unijob"));
  if (!place || document.querySelector("form.confirm")) return;
  sessionStorage.removeItem("unijob");
  if (place.path !== location.pathname) return;
  scrollTo(0, place.scrollY);
  restore(place);
  (controlNamed(place.name) ?? main).focus({ preventScroll: true });
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  // The second half of a double click could land on the next page: on Resume, or on a confirmation.
  if (button && event.detail > 1) event.preventDefault();
  if (button?.hasAttribute("data-dismiss")) button.parentElement.remove();
});

// --- Refreshing

let isPressed = false;
document.addEventListener("pointerdown", () => (isPressed = true));
for (const name of ["pointerup", "pointercancel", "contextmenu"]) {
  document.addEventListener(name, () => (isPressed = false));
}

let updatedAt = new Date();

function markStale(reason) {
  stale.hidden = !reason;
  stale.textContent = reason ? `${reason} This page is from ${updatedAt.toLocaleTimeString()}.` : "";
  document.body.classList.toggle("is-stale", Boolean(reason) && !isSelecting());
}

function isSelecting() {
  return !getSelection().isCollapsed && live.contains(getSelection().anchorNode);
}

// The next click or tap is likely to go there, so it must not move. A finger leaves only the focus behind.
function buttonInReach() {
  const button = live.querySelector("button:hover") ?? live.querySelector("button:focus");
  const top = button?.getBoundingClientRect().top;
  return top > 0 && top < innerHeight ? button : null;
}

function withoutTickets(part) {
  return part.innerHTML.replaceAll(/name="ticket" value="\w+"/g, "");
}

function replaceLive(fresh) {
  const freshDetails = fresh.querySelectorAll("details");
  live.querySelectorAll("details").forEach((old, at) => freshDetails[at]?.toggleAttribute("open", old.open));
  if (withoutTickets(fresh) === withoutTickets(live)) return;
  const scrolled = [...live.querySelectorAll("pre")].map((old) => old.scrollLeft);
  const focused = live.contains(document.activeElement) ? nameOf(document.activeElement) : null;
  const inReach = placeOf(buttonInReach());
  live.replaceChildren(...fresh.childNodes);
  live.querySelectorAll("pre").forEach((each, at) => (each.scrollLeft = scrolled[at] ?? 0));
  restore(inReach);
  if (focused) controlNamed(focused)?.focus({ preventScroll: true });
}

// This returns why the page could not be brought up to date, or nothing.
async function refresh() {
  const answer = await fetch(location.href, { redirect: "manual", signal: AbortSignal.timeout(GIVE_UP) });
  if (answer.type === "opaqueredirect" || [401, 403].includes(answer.status)) {
    return "Your session has ended, so reload and log in again.";
  }
  if (!answer.ok) return `The dashboard answers with the error ${answer.status}.`;
  const page = new DOMParser().parseFromString(await answer.text(), "text/html");
  if (page.getElementById("still")) return location.reload(); // a confirmation has finished counting
  const fresh = page.getElementById("live");
  if (!fresh) return "Another page answers in place of the dashboard, so reload.";
  const notice = page.getElementById("notice");
  if (notice) {
    document.getElementById("notice")?.remove();
    stale.after(notice);
  }
  if (isSelecting()) return "Refreshing waits while text is selected.";
  // A click is lost if its button is replaced between the press and the release.
  if (isPressed) await new Promise((resolve) => setTimeout(resolve, SOON));
  replaceLive(fresh);
  updatedAt = new Date();
}

let timer = null;

async function keepFresh() {
  timer = null;
  if (wanted.checked && !document.hidden) {
    const late = setTimeout(markStale, LATE, "The dashboard is slow to answer, as when a broker hangs.");
    markStale(await refresh().catch(() => "The dashboard does not answer."));
    clearTimeout(late);
  }
  planRefresh();
}

function planRefresh() {
  timer = setTimeout(keepFresh, document.querySelector("[data-soon], #notice.working") ? SOON : EVERY);
}

// A hidden tab is not refreshed, so it catches up as soon as it is shown.
document.addEventListener("visibilitychange", () => {
  if (document.hidden || timer === null) return;
  clearTimeout(timer);
  keepFresh();
});

// --- On loading

returnToTheButton();
if (live) planRefresh();
// "Paused mail." need not stay true. A failure stays until it is closed.
const success = document.querySelector("#notice.good");
if (success) setTimeout(() => success.remove(), NOTICE_LASTS);
