// The list of clips, its pagination and its cursor. A page that has been shown is never reordered. A clip's
// verdict is kept or rejected. Its successor is its row after a reload, or the row that a trim made of it.

import { coalesceCalls, getJson } from "./api.js";
import { renderCards, renderVerdicts } from "./cards.js";
import { findOverlappingClip } from "./clips.js";
import { $ } from "./dom.js";

export const PAGE_SIZE = 36;

let clipIds = [];
let pageStart = 0;
let shownCount = 0; // the end of the furthest page that has been shown
let pageClips = [];
let cursorIndex = 0;
// While another page loads: where its cursor will be, as `{ index }` or `{ clip }`.
let cursorTarget = null;

/** Return the clip under the cursor, or undefined while another page loads. */
export const getCursorClip = () => (cursorTarget ? undefined : pageClips[cursorIndex]);

export const renderGridVerdicts = () => renderVerdicts(pageClips, cursorIndex);

/** Fetch the current page's clips from the server. */
export const refreshPage = coalesceCalls(async () => {
  const target = cursorTarget;
  const pageIds = clipIds.slice(pageStart, pageStart + PAGE_SIZE);
  const clips = await getJson("clips", { ids: pageIds });
  if (target !== cursorTarget) return;
  const { clip, index = cursorIndex } = target ?? { clip: pageClips[cursorIndex] };
  const successor = clip && findOverlappingClip(clip, clips); // a trim changes a clip's id
  [pageClips, cursorTarget] = [clips, null];
  const pageEnd = pageStart + pageIds.length;
  renderCards(clips, clipIds.slice(pageEnd, pageEnd + PAGE_SIZE));
  $("#grid").ariaBusy = "false";
  $("#page-range").textContent = clipIds.length ? `${pageStart + 1}–${pageEnd} of ${clipIds.length.toLocaleString()}` : "";
  $("#previous-page").disabled = pageStart === 0;
  $("#next-page").disabled = pageEnd >= clipIds.length;
  setCursor(successor ? clips.indexOf(successor) : index, { shouldScroll: target !== null });
});

export function showClipIds(newClipIds) {
  [clipIds, shownCount] = [newClipIds, 0];
  return loadPage(0, { index: 0 });
}

/** Sort the clips of the pages that have not been shown as in `orderedIds`. Those that it lacks go last. */
export function reorderUnshownClips(orderedIds) {
  const unshownIds = new Set(clipIds.splice(shownCount));
  for (const clipId of orderedIds) if (unshownIds.delete(clipId)) clipIds.push(clipId);
  for (const clipId of unshownIds) clipIds.push(clipId);
}

/** Return those of `candidateIds` that are in the list. */
export const filterListedIds = (candidateIds) => [...new Set(candidateIds).intersection(new Set(clipIds))];

export function setCursor(index, { shouldScroll = true } = {}) {
  cursorIndex = Math.max(0, Math.min(index, pageClips.length - 1));
  renderGridVerdicts();
  if (shouldScroll) $(".card.current")?.scrollIntoView({ block: "nearest" });
}

export async function moveCursor(offset) {
  if (cursorTarget) return;
  const index = cursorIndex + offset;
  if (index >= pageClips.length && pageStart + PAGE_SIZE < clipIds.length) await loadPage(pageStart + PAGE_SIZE, { index: 0 });
  else if (index < 0 && pageStart > 0) await loadPage(pageStart - PAGE_SIZE, { index: Infinity });
  else setCursor(index);
}

export const getPosition = () => ({ clipIds, pageStart, clip: pageClips[cursorIndex] });

/** Return to a result of `getPosition`, unless the list has been replaced. */
export async function restorePosition(position) {
  if (position.clipIds !== clipIds || !position.clip) return;
  const index = cursorTarget ? -1 : pageClips.indexOf(findOverlappingClip(position.clip, pageClips));
  if (index >= 0) setCursor(index);
  else await loadPage(position.pageStart, { clip: position.clip });
}

function loadPage(start, target) {
  if (start < 0 || (start > 0 && start >= clipIds.length)) return undefined;
  [pageStart, cursorTarget] = [start, target];
  shownCount = Math.max(shownCount, start + PAGE_SIZE);
  return refreshPage();
}

$("#previous-page").onclick = () => loadPage(pageStart - PAGE_SIZE, { index: 0 });
$("#next-page").onclick = () => loadPage(pageStart + PAGE_SIZE, { index: 0 });
