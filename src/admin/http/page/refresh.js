/* Keeps the status page current without reloading it, so that a selection and the scroll positions stay. */
"use strict";

const INTERVAL_MS = 4000;
const PATIENCE_MS = 10000;
const FOCUSABLE = "a, summary";

/**
 * Gives a part of the page its new content, unless the reader has selected text in it.
 * @param {Element} part
 * @param {Element} fresh
 */
function update(part, fresh) {
  const selection = getSelection();
  const isHeld = selection !== null && !selection.isCollapsed && selection.containsNode(part, true);
  part.classList.toggle("outdated", isHeld);
  if (isHeld || part.innerHTML === fresh.innerHTML) {
    return;
  }
  const opened = new Set(Array.from(part.querySelectorAll("details[open]"), (details) => details.id));
  const focused = Array.from(part.querySelectorAll(FOCUSABLE)).findIndex((it) => it === document.activeElement);
  part.replaceChildren(...fresh.childNodes);
  for (const details of part.querySelectorAll("details")) {
    details.open = opened.has(details.id);
  }
  const target = part.querySelectorAll(FOCUSABLE)[focused];
  if (target instanceof HTMLElement) {
    target.focus({ preventScroll: true });
  }
}

/** @returns {Promise<Document | null>} */
async function load() {
  try {
    const url = location.origin + location.pathname + location.search;
    const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) });
    return response.ok ? new DOMParser().parseFromString(await response.text(), "text/html") : null;
  } catch {
    return null;
  }
}

/** @returns {Promise<void>} */
async function refresh() {
  if (!document.hidden) {
    const page = await load();
    document.body.classList.toggle("unreachable", page === null);
    for (const fresh of page?.querySelectorAll(".live") ?? []) {
      const part = document.getElementById(fresh.id);
      if (part !== null) {
        update(part, fresh);
      }
    }
  }
  setTimeout(refresh, INTERVAL_MS);
}

setTimeout(refresh, INTERVAL_MS);
