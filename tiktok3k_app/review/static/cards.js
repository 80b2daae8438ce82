// The cards of one grid page, one per clip, and the loading of their previews: a thumbnail, then a looping video
// ("loop"). A verdict is kept or rejected, and a proposal is a model's suggestion to reverse it. A withdrawn video
// lacks consent or shows a minor.

import { fetchMedia } from "./api.js";
import { formatPercent, getTitle, getVerdict, tagNames } from "./clips.js";
import { $, createElement, setMessage } from "./dom.js";

// A browser opens six connections per host, and a decision must never wait for a preview.
const MAX_CONCURRENT_LOADS = 3;

const requestedLoopIds = new Set();
let cardsByKey = new Map();
let loadQueue = [];
let activeLoadCount = 0;

const getCardKey = (clip) => `${clip.clip_id}-${clip.is_withdrawn}`;

const visibilityObserver = new IntersectionObserver((entries) => {
  for (const { target: video, isIntersecting } of entries) {
    video.autoplay = isIntersecting;
    if (isIntersecting && video.src) video.play().catch(() => {});
    else video.pause();
  }
});

/** Show a card for each of `clips`, reusing existing ones, and prefetch the videos of `prefetchIds`. */
export function renderCards(clips, prefetchIds) {
  const previousCards = cardsByKey;
  cardsByKey = new Map(clips.map((clip) => [getCardKey(clip), previousCards.get(getCardKey(clip)) ?? createCard(clip)]));
  for (const [key, card] of previousCards) if (!cardsByKey.has(key)) removeCard(card);
  const grid = $("#grid");
  const cards = [...cardsByKey.values()];
  cards.forEach((card, index) => {
    if (grid.children[index] !== card.element) grid.insertBefore(card.element, grid.children[index] ?? null);
  });
  const listLoads = (mediaType) =>
    cards.filter((card) => card.missingMediaTypes.has(mediaType)).map((card) => ({ mediaType, clipId: card.clipId, card }));
  const prefetches = prefetchIds.filter((clipId) => !requestedLoopIds.has(clipId)).map((clipId) => ({ mediaType: "loop", clipId }));
  loadQueue = [...listLoads("thumbnail"), ...listLoads("loop"), ...prefetches];
  while (activeLoadCount < MAX_CONCURRENT_LOADS && loadQueue.length) drainLoadQueue();
}

/** Update the badges of the cards that `renderCards(clips)` created. */
export function renderVerdicts(clips, cursorIndex) {
  clips.forEach((clip, index) => {
    const { className, label } = getVerdict(clip);
    const { element, badge, proposal } = cardsByKey.get(getCardKey(clip));
    element.className = `card ${className}${index === cursorIndex ? " current" : ""}`;
    if (badge.textContent !== label) badge.textContent = label; // an assignment forces a layout
    const hasProposal = clip.proposed_verdict && className !== "saving";
    const proposalLabel = hasProposal ? `${clip.proposed_verdict}? ${formatPercent(clip.error_probability)}` : "";
    if (proposal.textContent !== proposalLabel) setMessage(proposal, proposalLabel);
  });
}

export const getColumnCount = () => getComputedStyle($("#grid")).gridTemplateColumns.split(" ").length;

function createCard(clip) {
  const video = createElement("video", { muted: true, loop: true, playsInline: true });
  const placeholder = createElement("div", { className: "placeholder" });
  setMessage(placeholder, clip.is_withdrawn ? "Withdrawn: no preview" : "Loading preview…");
  const badge = createElement("span", { className: "badge" });
  const proposal = createElement("span", { className: "proposal", hidden: true });
  const tags = tagNames.map((name) => clip[name]).filter(Boolean).join(" · ");
  // `provenance` is the metadata of the clip's video.
  const metadata = [`${(clip.end_s - clip.start_s).toFixed(1)} s`, `${clip.width}×${clip.height}`, clip.provenance.creator];
  const element = createElement(
    "div",
    {},
    createElement("div", { className: "preview" }, video, placeholder, proposal),
    badge,
    createElement("p", { title: getTitle(clip) }, getTitle(clip)),
    createElement("p", { className: "muted" }, metadata.filter(Boolean).join(" · ")),
    createElement("p", { className: "muted tags", title: tags }, tags),
  );
  visibilityObserver.observe(video);
  const missingMediaTypes = new Set(clip.is_withdrawn ? [] : ["thumbnail", "loop"]);
  return { clipId: clip.clip_id, element, video, placeholder, badge, proposal, missingMediaTypes };
}

function removeCard({ element, video }) {
  visibilityObserver.unobserve(video);
  for (const url of [video.src, video.poster]) URL.revokeObjectURL(url);
  element.remove();
}

async function drainLoadQueue() {
  activeLoadCount += 1;
  while (loadQueue.length) {
    const { mediaType, clipId, card } = loadQueue.shift();
    card?.missingMediaTypes.delete(mediaType);
    if (mediaType === "loop") requestedLoopIds.add(clipId);
    try {
      const blob = await fetchMedia(mediaType, clipId);
      if (!card?.element.isConnected) continue;
      card.video[mediaType === "thumbnail" ? "poster" : "src"] = URL.createObjectURL(blob);
      setMessage(card.placeholder, "");
    } catch (error) {
      if (!card) continue;
      card.missingMediaTypes.add(mediaType); // the next `renderCards` retries it
      setMessage(card.placeholder, error.message);
    }
  }
  activeLoadCount -= 1;
}
