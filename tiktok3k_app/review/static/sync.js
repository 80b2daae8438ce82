// Polls the server, and refreshes the page whenever the catalog (the dataset's table of clips) changes, or the
// reviewer's decisions that it does not include yet. A span is a time range of an input video, and a verdict
// is a clip's keep or reject label. `status.model` describes the classifier that learns from the decisions.

import { coalesceCalls, getJson } from "./api.js";
import { unsyncedSpans } from "./clips.js";
import { refreshDetail, renderDetail } from "./detail.js";
import { $, setMessage } from "./dom.js";
import { refreshPage, renderGridVerdicts } from "./grid.js";
import { renderModelStatus } from "./proposals.js";
import { refreshPredictions, refreshSidebar } from "./sidebar.js";

const SAVING_POLL_INTERVAL_MS = 200;
const IDLE_POLL_INTERVAL_MS = 1500;

const acknowledgedSpans = new Set();
let syncedStatus = {};
let pollTimer;

/** Show the clips in `span` as saving until the page reflects `request`, a promise, or until it fails. */
export function markSaving(span, request) {
  const entry = { ...span };
  unsyncedSpans.add(entry);
  renderVerdicts();
  const handleFailure = () => {
    unsyncedSpans.delete(entry);
    renderVerdicts();
  };
  request.then(() => acknowledgedSpans.add(entry), handleFailure).then(pollStatus);
}

/** `status` is the server's status from before the page first read the catalog. */
export function startPolling(status) {
  syncedStatus = status;
  pollStatus();
}

function renderVerdicts() {
  renderGridVerdicts();
  renderDetail();
}

export const pollStatus = coalesceCalls(async () => {
  clearTimeout(pollTimer);
  let intervalMs = IDLE_POLL_INTERVAL_MS;
  // Rows that are fetched from here on either include these decisions or have `is_saving` set.
  const spans = [...acknowledgedSpans];
  try {
    const status = await getJson("status");
    if (status.revision !== syncedStatus.revision) await Promise.all([refreshPage(), refreshDetail()]);
    if (status.catalog_version !== syncedStatus.catalog_version) await refreshSidebar();
    else if (status.model.version !== syncedStatus.model.version) refreshPredictions();
    syncedStatus = status;
    renderModelStatus(status.model);
    setMessage($("#error"), status.error && `Decisions are saved, but the catalog could not be updated: ${status.error}`);
    if (status.pending_count && !status.error) intervalMs = SAVING_POLL_INTERVAL_MS;
    for (const span of spans) {
      acknowledgedSpans.delete(span);
      unsyncedSpans.delete(span);
    }
    if (spans.length) renderVerdicts();
  } catch (error) {
    setMessage($("#error"), error.message);
  }
  pollTimer = setTimeout(pollStatus, intervalMs);
});
