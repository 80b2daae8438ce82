// Sends the reviewer's decisions (keep, reject, trim) and undos to the server, in the order of their key presses. A
// span is a time range of a source (an input video). A withdrawal rejects a whole source, because it lacks consent or
// shows a minor, and a reinstatement reverses it. `keep_blocker` is the reason why a clip cannot be kept.

import { postJson } from "./api.js";
import { getOpenedClip, openDetail } from "./detail.js";
import { showToast } from "./dom.js";
import { getCursorClip, getPosition, moveCursor, restorePosition } from "./grid.js";
import { getMarkedRange } from "./player.js";
import { markSaving, pollStatus } from "./sync.js";
import { confirmReinstatement, hideWithdrawalNotice, showWithdrawalNotice, withdrawalReasons } from "./withdrawals.js";

const CONFIRMATION_REQUIRED_STATUS = 409;

const undoStack = [];
let requestQueue = Promise.resolve();
let queuedRequestCount = 0;

export const getTargetClip = () => getOpenedClip() ?? getCursorClip();
const getSourceSpan = (clip) => ({ source_id: clip.source_id, start_s: 0, end_s: Infinity });

/** Move the grid's cursor. An open detail view follows it. */
export async function navigateClips(offset) {
  await moveCursor(offset);
  if (getOpenedClip() && getCursorClip()) await openDetail(getCursorClip());
}

export function keepClip() {
  const clip = getTargetClip();
  if (!clip) return;
  if (clip.keep_blocker) return showToast(clip.keep_blocker);
  submitKeep(clip, {});
  if (!clip.is_withdrawn) advanceFrom(clip);
}

export function trimClip() {
  const clip = getOpenedClip();
  const [first, last] = getMarkedRange();
  if (clip.keep_blocker) showToast(clip.keep_blocker);
  else if (first > last) showToast(`The end mark (frame ${last}) is before the start mark (frame ${first}).`);
  else if (last - first + 1 < clip.frames) submitKeep(clip, { frame_range: [first, last] });
  else if (clip.is_withdrawn) submitKeep(clip, {}); // it has no preview to mark, so this asks to reinstate it
  else showToast("Nothing to trim: first mark a start with I or an end with O.");
}

export function rejectClip(reason) {
  const clip = getTargetClip();
  if (!clip) return;
  const isWithdrawal = withdrawalReasons.has(reason);
  submitAction("reject", { reason }, clip, isWithdrawal ? getSourceSpan(clip) : clip).then(
    () => isWithdrawal && showWithdrawalNotice(clip),
    reportFailure,
  );
  advanceFrom(clip);
}

export async function undoLastAction() {
  const action = undoStack.pop();
  if (!action) return showToast("Nothing to undo.");
  const request = enqueueRequest(async () => {
    if (action.id) await postJson("undo", { action_id: action.id }); // without an id, it was never saved
  });
  if (action.clip) {
    markSaving(action.span, request);
    if (getOpenedClip()) openDetail(action.clip);
    restorePosition(action.position);
  }
  try {
    await request;
    if (!action.clip) pollStatus();
    if (withdrawalReasons.has(action.reason)) hideWithdrawalNotice();
  } catch (error) {
    undoStack.push(action);
    showToast(`Not undone. ${error.message}`);
  }
}

/** Send a request that decides on many clips, as one step of the undo history. Resolve to its response. */
export function submitBulkAction(sendRequest) {
  return enqueueAction({ id: null }, sendRequest).finally(pollStatus);
}

async function submitKeep(clip, parameters) {
  try {
    await submitAction("keep", parameters, clip, parameters.reinstate_source ? getSourceSpan(clip) : clip);
    if (parameters.reinstate_source) hideWithdrawalNotice();
  } catch (error) {
    if (error.status !== CONFIRMATION_REQUIRED_STATUS) reportFailure(error);
    else if (await confirmReinstatement(clip, error.message)) await submitKeep(clip, { ...parameters, reinstate_source: true });
  }
}

/** Post a decision on `clip`, and show the clips in `span` as saving. */
function submitAction(path, parameters, clip, span) {
  const action = { id: null, reason: parameters.reason, clip, span, position: getPosition() };
  const request = enqueueAction(action, () => postJson(path, { clip_id: clip.clip_id, ...parameters }));
  markSaving(span, request);
  return request;
}

/** Push `action` on the undo stack, and remove it again if its request fails. */
function enqueueAction(action, sendRequest) {
  undoStack.push(action);
  return enqueueRequest(async () => {
    try {
      const response = await sendRequest();
      action.id = response.action_id;
      return response;
    } catch (error) {
      if (undoStack.includes(action)) undoStack.splice(undoStack.indexOf(action), 1);
      throw error;
    }
  });
}

function enqueueRequest(sendRequest) {
  queuedRequestCount += 1;
  const request = requestQueue.then(sendRequest).finally(() => (queuedRequestCount -= 1));
  requestQueue = request.catch(() => {});
  return request;
}

/** Go to the next clip, unless `clip` was opened from the timeline and is not the one under the cursor. */
function advanceFrom(clip) {
  if (clip.clip_id === getCursorClip()?.clip_id) navigateClips(1);
}

function reportFailure(error) {
  showToast(`Not saved. ${error.message}`);
}

window.addEventListener("beforeunload", (event) => queuedRequestCount && event.preventDefault());
