// Keyboard shortcuts of the clip review page. A focused control keeps the keys that operate it.
// The cursor is the grid's selected card. The target clip is the one in the detail view, else the cursor's.

import { getColumnCount } from "./cards.js";
import { formatReasons, reviewReasons } from "./clips.js";
import { getTargetClip, keepClip, navigateClips, rejectClip, trimClip, undoLastAction } from "./decisions.js";
import { closeDetail, getOpenedClip, openDetail } from "./detail.js";
import { $, createElement } from "./dom.js";
import { getCursorClip, setCursor } from "./grid.js";
import { playerKeyActions } from "./player.js";
import { setFilters } from "./sidebar.js";

const getRowOffset = () => (getOpenedClip() ? 1 : getColumnCount());
const openCursorClip = () => !getOpenedClip() && getCursorClip() && openDetail(getCursorClip());

const navigationActions = {
  arrowleft: () => navigateClips(-1),
  arrowright: () => navigateClips(1),
  arrowup: () => navigateClips(-getRowOffset()),
  arrowdown: () => navigateClips(getRowOffset()),
  enter: openCursorClip,
  // The filter `like` sorts the clips by their similarity to the given one.
  s: () => getTargetClip() && setFilters({ like: getTargetClip().clip_id, search: "", reverse: "" }),
  escape: () => (document.activeElement.matches("aside *") ? document.activeElement.blur() : closeDetail()),
};
const decisionActions = { k: keepClip, u: undoLastAction, t: () => getOpenedClip() && trimClip() };

let isUsingPointer = false;

/** Bind the number keys to the rejection reasons `reviewReasons`, and start handling keys. */
export function initializeKeyboard() {
  reviewReasons.forEach((reason, index) => {
    decisionActions[index + 1] = () => rejectClip(reason);
    $("#keys").append(
      createElement("dt", {}, createElement("kbd", {}, index + 1)),
      createElement("dd", {}, `✕ ${formatReasons([reason])}`),
    );
  });
  document.onkeydown = handleKeyDown;
}

function isControlKey(control, key) {
  if (!control.checkVisibility()) return false; // a button of a closed dialog holds the focus for a moment
  if (control.matches("select, [type=search]")) return key !== "escape";
  if (control.matches("[type=range]")) return key.startsWith("arrow");
  return control.matches("button, summary, [type=checkbox]") && (key === "enter" || key === " ");
}

function handleKeyDown(event) {
  isUsingPointer = false;
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey || event.altKey || $("dialog[open]") || isControlKey(event.target, key)) return;
  const action = decisionActions[key] ?? navigationActions[key] ?? (getOpenedClip() && playerKeyActions[key]);
  if (!action) return;
  event.preventDefault();
  if (!(event.repeat && key in decisionActions)) action(); // a held key must not decide on unseen clips
}

// A control that was operated with the pointer releases the focus, so that the shortcuts keep working.
function releaseFocus(selector) {
  if (isUsingPointer && document.activeElement.matches(selector)) document.activeElement.blur();
}

document.addEventListener("pointerdown", () => (isUsingPointer = true));
document.addEventListener("click", () => releaseFocus("button, summary, [type=checkbox]"));
document.addEventListener("change", () => releaseFocus("select"));
$("#grid").onclick = ({ target }) => {
  const card = target.closest(".card");
  if (!card) return;
  setCursor([...$("#grid").children].indexOf(card));
  openCursorClip();
};
