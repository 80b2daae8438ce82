// The entry point of the page on which a reviewer keeps, rejects and trims clips. A rejection for a withdrawal reason
// (no consent, or a minor) covers the whole video. A proposal is a model's suggestion to reverse a keep or a rejection.

import { getJson } from "./api.js";
import { reasonLabels, reviewReasons, tagNames } from "./clips.js";
import { submitBulkAction } from "./decisions.js";
import { $, setMessage, showToast } from "./dom.js";
import { initializeKeyboard } from "./keyboard.js";
import { initializeProposals } from "./proposals.js";
import { initializeSidebar, setFilters } from "./sidebar.js";
import { startPolling } from "./sync.js";
import { withdrawalReasons } from "./withdrawals.js";

window.onunhandledrejection = (event) => {
  showToast(event.reason.message);
  if ("status" in event.reason) event.preventDefault(); // a failed request, not a bug for the console
};

try {
  const status = await getJson("status");
  const overview = await getJson("overview");
  Object.assign(reasonLabels, overview.reason_labels);
  for (const reason of overview.withdrawal_reasons) withdrawalReasons.add(reason);
  reviewReasons.push(...overview.review_reasons);
  tagNames.push(...Object.keys(overview.tag_counts));
  initializeKeyboard();
  initializeProposals(setFilters, submitBulkAction);
  await initializeSidebar(overview).catch((error) => showToast(error.message)); // the URL may name an unknown clip
  startPolling(status);
} catch (error) {
  setMessage($("#error"), error.message);
}
