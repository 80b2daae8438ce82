// The notice that follows a withdrawal, and the dialog that confirms undoing one. A withdrawal rejects a whole source
// (an input video), because it lacks consent or shows a minor.

import { getJson } from "./api.js";
import { formatCount, getTitle } from "./clips.js";
import { $ } from "./dom.js";
import { clearTagFilters, setFilters } from "./sidebar.js";

const dialog = $("#reinstate-dialog");

export const withdrawalReasons = new Set();

export const hideWithdrawalNotice = () => ($("#notice").hidden = true);

/** Report that `clip`'s source was withdrawn, and offer to list its creator's other videos. */
export async function showWithdrawalNotice(clip) {
  const creator = await getJson(`sources/${clip.source_id}/creator`);
  let creatorText = "Its creator is unknown, so other videos of this person cannot be listed.";
  if (creator.source_count)
    creatorText = `${creator.name} has ${formatCount(creator.source_count, "other video")}, with ${formatCount(creator.kept_count, "kept clip")}.`;
  else if (creator.name) creatorText = `${creator.name} has no other videos.`;
  $("#notice-text").textContent = `All of “${getTitle(clip)}” is withdrawn, with its duplicates. ${creatorText}`;
  $("#show-creator").hidden = !creator.source_count;
  $("#show-creator").onclick = () => {
    clearTagFilters();
    return setFilters({ creator: `"${creator.name}"`, show: "all", reason: "", split: "", search: "", like: "" });
  };
  $("#notice").hidden = false;
}

/** Resolve to whether the reviewer confirms reinstating `clip`'s source. */
export async function confirmReinstatement(clip, explanation) {
  if (dialog.open) return false; // one answer must not confirm two requests
  $("#reinstate-title").textContent = getTitle(clip);
  $("#reinstate-explanation").textContent = explanation;
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  return dialog.returnValue === "reinstate";
}

$("#dismiss-notice").onclick = hideWithdrawalNotice;
