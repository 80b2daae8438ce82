// Plays the opened clip frame by frame, and holds the trim marks: the first and last frame to keep. An annotated clip's
// video has five panels: the frame, and its maps (skeleton, segmentation, depth and normals). A withdrawn video lacks
// consent or shows a minor.

import { coalesceCalls, fetchMedia, getJson } from "./api.js";
import { $, setMessage } from "./dom.js";

const MAP_MODES = ["maps side by side", "skeleton overlay", "segmentation overlay", "depth overlay", "normals overlay"];
// In frames. It keeps floating-point error from rounding a frame's start time down to the previous frame.
const FRAME_EPSILON = 1e-3;

const video = $("#player");
const canvas = $("canvas");
const seekSlider = $("#seek");
video.muted = true;

let clip = null;
let animationFrameId;
let loadedKey = null;
let panelCount = 1;
let mapMode = 0;
let marks = { first: 0, last: 0 }; // inclusive

const getVideoKey = (row) => row && `${row.clip_id}-${row.is_withdrawn}`;
const hasVideo = () => loadedKey !== null && video.readyState >= video.HAVE_METADATA;
const clampFrame = (frameIndex) => Math.max(0, Math.min(frameIndex, clip.frames - 1));
const getFrameIndex = () => (hasVideo() ? clampFrame(Math.floor(video.currentTime * clip.fps + FRAME_EPSILON)) : 0);

export const getMarkedRange = () => [marks.first, marks.last];

/** Play `newClip`, or nothing if it is null. Another row of the same clip keeps the position and the marks. */
export function setPlayerClip(newClip) {
  const isSameVideo = getVideoKey(clip) === getVideoKey(newClip);
  clip = newClip;
  if (isSameVideo) return;
  loadedKey = null;
  URL.revokeObjectURL(video.src);
  video.removeAttribute("src");
  video.load();
  cancelAnimationFrame(animationFrameId);
  if (!clip) return;
  marks = { first: 0, last: clip.frames - 1 };
  seekSlider.max = clip.frames - 1;
  setPlaceholder(clip.is_withdrawn ? "Withdrawn: no preview" : "Encoding the preview…", !clip.is_withdrawn);
  renderFrame();
  loadVideo();
}

export const playerKeyActions = {
  " ": () => (video.paused && hasVideo() ? video.play().catch(() => {}) : seekToFrame(getFrameIndex())),
  ",": () => seekToFrame(getFrameIndex() - 1),
  ".": () => seekToFrame(getFrameIndex() + 1),
  i: () => setMark("first"),
  o: () => setMark("last"),
  m: () => (mapMode = (mapMode + 1) % MAP_MODES.length),
};

// One request at a time: the server finishes encoding a preview even if its request is aborted.
const loadVideo = coalesceCalls(async () => {
  const key = getVideoKey(clip);
  if (!clip || clip.is_withdrawn || key === loadedKey) return;
  try {
    const { blob, hasMaps } = await fetchVideo(clip.clip_id);
    if (key !== getVideoKey(clip)) return;
    [loadedKey, panelCount] = [key, hasMaps ? MAP_MODES.length : 1];
    video.src = URL.createObjectURL(blob);
    video.play().catch(() => {});
    setPlaceholder("");
  } catch (error) {
    if (key === getVideoKey(clip)) setPlaceholder(error.message);
  }
});

async function fetchVideo(clipId) {
  const { is_annotated: isAnnotated } = await getJson(`clips/${clipId}/annotation`);
  // A clip whose annotations are unreadable can still be reviewed without its maps.
  const mapsBlob = isAnnotated ? await fetchMedia("maps", clipId).catch(() => null) : null;
  return { blob: mapsBlob ?? (await fetchMedia("full", clipId)), hasMaps: mapsBlob !== null };
}

function setPlaceholder(text, isLoading = false) {
  setMessage($("#viewport .placeholder"), text);
  $("#viewport progress").hidden = !isLoading;
}

/** Pause in the middle of a frame's interval, where rounding cannot make the browser show its neighbor. */
function seekToFrame(frameIndex) {
  if (!hasVideo()) return;
  video.pause();
  video.currentTime = (clampFrame(frameIndex) + 0.5) / clip.fps;
}

function setMark(name) {
  if (hasVideo()) marks[name] = getFrameIndex();
}

function renderControls() {
  const frameIndex = getFrameIndex();
  seekSlider.value = frameIndex;
  $("#position").textContent = `frame ${frameIndex} · ${(clip.start_s + frameIndex / clip.fps).toFixed(2)} s`;
  $("#marks").textContent = `marked ${marks.first} to ${marks.last}`;
  $("#marks").className = marks.first > marks.last ? "invalid" : "";
  $("#marked-range").style.marginLeft = `${(100 * marks.first) / clip.frames}%`;
  $("#marked-range").style.width = `${(100 * Math.max(marks.last + 1 - marks.first, 0)) / clip.frames}%`;
  $("#map-mode").textContent = hasVideo() && panelCount > 1 ? MAP_MODES[mapMode] : "maps, once annotated";
}

function renderFrame() {
  animationFrameId = requestAnimationFrame(renderFrame);
  renderControls();
  const overlayIndex = panelCount > 1 ? mapMode : 0;
  const [width, height] = [video.videoWidth / (overlayIndex ? panelCount : 1), video.videoHeight];
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  if (video.readyState < video.HAVE_CURRENT_DATA) return;
  const context = canvas.getContext("2d");
  context.globalCompositeOperation = "copy";
  context.drawImage(video, 0, 0, width, height, 0, 0, width, height);
  context.globalCompositeOperation = "screen";
  if (overlayIndex) context.drawImage(video, overlayIndex * width, 0, width, height, 0, 0, width, height);
}

seekSlider.oninput = () => seekToFrame(seekSlider.valueAsNumber);
