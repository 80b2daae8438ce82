// The buttons that list, accept and revert proposals. A proposal is the suggestion of a model, fitted to the reviewer's
// decisions, to reverse a clip's verdict (keep or reject).

import { postJson } from "./api.js";
import { formatCount } from "./clips.js";
import { $, setMessage, showToast } from "./dom.js";

const SHOW_PREFIX = "proposed_";

let listedVerdict = null;
let acceptableIds = [];

/**
 * `setFilters` lists clips. `submitBulkAction(sendRequest)` queues a request that the undo key can revert,
 * and resolves to its response.
 */
export function initializeProposals(setFilters, submitBulkAction) {
  const submitRequest = async (path, body, formatResult) => {
    setBusy(true);
    try {
      const { clip_count: clipCount } = await submitBulkAction(() => postJson(path, body));
      showToast(`${formatResult(clipCount)}${clipCount ? " Press U to undo." : ""}`);
    } finally {
      setBusy(false);
    }
  };
  for (const verdict of ["keep", "reject"]) $(`#show-proposed-${verdict}`).onclick = () => setFilters({ show: SHOW_PREFIX + verdict });
  $("#accept-proposals").onclick = () => {
    const body = { verdict: listedVerdict, clip_ids: acceptableIds };
    return submitRequest("proposals/accept", body, (count) => `Accepted ${count.toLocaleString()} of ${formatCount(body.clip_ids.length, "proposal")}.`);
  };
  $("#revert-proposals").onclick = () =>
    submitRequest("proposals/revert", {}, (count) => `Reverted ${formatCount(count, "accepted proposal")}.`);
}

/** Show the `model` field of the server's status. */
export function renderModelStatus(model) {
  const proposalCount = model.proposal_counts.keep + model.proposal_counts.reject;
  let text = `Learned from ${formatCount(model.training_count, "decision")}.`;
  if (!proposalCount) text += " No proposals. Decide on every clip that you watch, also if its verdict is right.";
  $("#model-status").textContent = model.error ? `The model could not be fitted: ${model.error}` : text;
  for (const [verdict, count] of Object.entries(model.proposal_counts))
    setMessage($(`#show-proposed-${verdict}`), count ? `${count.toLocaleString()} to ${verdict}` : "");
  setMessage($("#revert-proposals"), model.accepted_count ? `Revert ${model.accepted_count.toLocaleString()} accepted` : "");
}

export const isProposalFilter = (show) => show.startsWith(SHOW_PREFIX);

/** Offer to accept `clipIds`, the listed clips that still match the filter `show`, if it lists proposals. */
export function setAcceptableIds(show, clipIds) {
  listedVerdict = isProposalFilter(show) ? show.slice(SHOW_PREFIX.length) : null;
  acceptableIds = listedVerdict ? clipIds : [];
  $("#proposal-bar").hidden = !acceptableIds.length;
  $("#accept-proposals").textContent = `Accept: ${listedVerdict} ${formatCount(acceptableIds.length, "clip")}`;
}

function setBusy(isBusy) {
  $("#accept-proposals").disabled = $("#revert-proposals").disabled = isBusy;
  $("#proposal-progress").hidden = !isBusy;
}
