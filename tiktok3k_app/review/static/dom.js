// DOM helpers. Text is always inserted as text nodes, never as markup.

const TOAST_DURATION_MS = 6000;

export const $ = (selector) => document.querySelector(selector);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function fillDescriptionList(list, entries) {
  list.replaceChildren(
    ...entries.flatMap(([term, value]) => [createElement("dt", {}, term), createElement("dd", {}, value)]),
  );
}

/** Set the text of `element`, and hide it if `text` is empty. */
export function setMessage(element, text) {
  Object.assign(element, { textContent: text ?? "", hidden: !text });
}

/** Show `text` for a few seconds. Toasts stack, so that a later one cannot hide a failure. */
export function showToast(text) {
  const toast = createElement("div", {}, text);
  [...$("#toasts").children].find((other) => other.textContent === text)?.remove();
  $("#toasts").append(toast);
  setTimeout(() => toast.remove(), TOAST_DURATION_MS);
}
