// Refreshes the page's live part. Everything else works without a script.
const EVERY = 5000;
const FOCUSABLE = "a, button, summary, pre";

const address = new URL(location.href);
address.searchParams.delete("token"); // it is in a cookie by now
history.replaceState(null, "", address);

const live = document.getElementById("live");
const wanted = document.getElementById("refresh");
const isSelecting = () => !getSelection().isCollapsed && live.contains(getSelection().anchorNode);
// What a control does, so that the focus never moves to another job's button.
const identity = (node) => (node.form ?? node).outerHTML + node.textContent;

async function refresh() {
  const answer = await fetch(location.href, { redirect: "error" });
  const fresh = new DOMParser().parseFromString(await answer.text(), "text/html").getElementById("live");
  if (!answer.ok || !fresh) throw new Error(answer.statusText);
  live.querySelectorAll("details").forEach((old, at) => {
    fresh.querySelectorAll("details")[at]?.toggleAttribute("open", old.open);
  });
  if (fresh.innerHTML === live.innerHTML || isSelecting() || live.querySelector("button:hover")) return;
  const focused = live.contains(document.activeElement) && document.activeElement;
  const [was, href] = focused ? [identity(focused), focused.getAttribute("href")] : [];
  live.replaceChildren(...fresh.childNodes);
  const same = (node) => identity(node) === was || (href && node.getAttribute("href") === href);
  if (focused) [...live.querySelectorAll(FOCUSABLE)].find(same)?.focus({ preventScroll: true });
}

async function keepFresh() {
  if (wanted.checked && !document.hidden) {
    document.getElementById("stale").hidden = await refresh().then(() => true, () => false);
  }
  setTimeout(keepFresh, EVERY);
}

if (live) setTimeout(keepFresh, EVERY);
