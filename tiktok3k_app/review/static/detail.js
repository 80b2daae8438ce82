// The detail view: one clip's verdict (kept or rejected), scores and provenance (its video's metadata), and the
// timeline of its source, the video that it was cut from. A segment is any time range of the source, kept or not, and a
// transition is a cut or a fade.

import { coalesceCalls, getJson } from "./api.js";
import { findOverlappingClip, formatName, formatPercent, formatReasons, getTitle, getVerdict, tagNames } from "./clips.js";
import { $, createElement, fillDescriptionList, setMessage } from "./dom.js";
import { setPlayerClip } from "./player.js";

// `real_score` rates camera footage against animation. `text_on_dancer` is the fraction covered by text.
const SCORE_NAMES = ["quality", "motion", "dance_score", "real_score", "dancer_height", "sharpness", "brightness", "camera_motion", "text_on_dancer"];

let clip = null;
let source = null;

/** Return the clip in the detail view, or null if the view is closed. */
export const getOpenedClip = () => clip;

export function openDetail(newClip) {
  if (newClip.source_id !== clip?.source_id) source = null;
  setClip(newClip);
  return refreshDetail();
}

export const closeDetail = () => setClip(null);

/** Fetch the opened clip's source from the server, and follow the clip if its boundaries changed. */
export const refreshDetail = coalesceCalls(async () => {
  const sourceId = clip?.source_id;
  if (!sourceId) return;
  const response = await getJson(`sources/${sourceId}`);
  if (sourceId !== clip?.source_id) return;
  source = response;
  setClip(findOverlappingClip(clip, source.segments) ?? null);
});

export function renderDetail() {
  $("#detail").hidden = !clip;
  $("main").inert = Boolean(clip);
  if (!clip) return;
  const { className, label } = getVerdict(clip);
  Object.assign($("#verdict"), { className: `badge ${className}`, textContent: label });
  $("#title").textContent = getTitle(clip);
  setMessage($("#keep-blocker"), clip.keep_blocker); // why the reviewer cannot keep the clip
  const scores = SCORE_NAMES.filter((name) => clip[name] !== null).map((name) => [formatName(name), clip[name].toFixed(2)]);
  const tags = tagNames.filter((name) => clip[name]).map((name) => [formatName(name), `${clip[name]} (${formatPercent(clip[`${name}_confidence`])})`]);
  fillDescriptionList($("#scores"), [
    ["reasons", formatReasons(clip.reasons) || "none"],
    ["size", `${clip.width}×${clip.height}, ${clip.frames} frames`],
    ["framing", clip.framing ?? "not scored"],
    ...tags,
    // The predicted probability that the verdict is wrong.
    ...(clip.error_probability === null ? [] : [["error probability", formatPercent(clip.error_probability)]]),
    ...scores,
  ]);
  fillDescriptionList($("#provenance"), [["clip_id", clip.clip_id], ...Object.entries(clip.provenance)]);
  renderTimeline(source ?? { segments: [], transitions: [] });
}

function setClip(newClip) {
  clip = newClip;
  setPlayerClip(clip);
  renderDetail();
}

function renderTimeline({ duration_s: durationS, transitions, segments }) {
  const positionElement = (element, startS, endS) => {
    element.style.left = `${(100 * startS) / durationS}%`;
    element.style.width = `${(100 * (endS - startS)) / durationS}%`;
    return element;
  };
  const focusedIndex = [...$("#timeline").children].indexOf(document.activeElement);
  const buttons = segments.map((segment) => {
    const { className, label } = getVerdict(segment);
    const button = createElement("button", { className, title: label, onclick: () => setClip(segment) }, label);
    button.classList.toggle("current", segment.clip_id === clip.clip_id);
    return positionElement(button, segment.start_s, segment.end_s);
  });
  const cutMarkers = transitions.map(([startS, endS]) =>
    positionElement(createElement("div", { className: "cut" }), startS, endS),
  );
  $("#timeline").replaceChildren(...buttons, ...cutMarkers);
  buttons[focusedIndex]?.focus();
  fillDescriptionList(
    $("#segments"),
    segments.map((segment) => [`${segment.start_s.toFixed(2)}–${segment.end_s.toFixed(2)} s`, getVerdict(segment).label]),
  );
}

$("#close-detail").onclick = closeDetail;
