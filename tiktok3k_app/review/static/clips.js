// Labels and comparisons of rows of the catalog, the dataset's table of clips. A span is a time range of a source (an
// input video), and provenance is the source's metadata. A verdict is kept or rejected, and a proposal is a model's
// suggestion to reverse it. A trimmed row is a part that the reviewer cut off a clip. A release manifest is
// an exported list of clips with fixed crops, whose imported clips count as approved.

const MIN_OVERLAP_S = 1e-4;
// The clip duplicates a video that the user removed or blocklisted ("excluded"), or one for which the filmed
// person's consent is ambiguous ("withheld").
const DUPLICATE_EXCLUSION_REASONS = ["excluded", "withheld"];

/** By reason code. A code without a label, such as a plugin's, is shown as it is. */
export const reasonLabels = Object.create(null);
/** The reasons that a reviewer can give for a rejection. */
export const reviewReasons = [];

/** The catalog columns that hold a tag, such as the genre. Each has a column `NAME_confidence`. */
export const tagNames = [];

/** Spans with a decision that the clips in the page may not reflect. The server then sets `is_saving`. */
export const unsyncedSpans = new Set();

const computeOverlap = (first, second) =>
  first.source_id === second.source_id
    ? Math.min(first.end_s, second.end_s) - Math.max(first.start_s, second.start_s)
    : 0;

/** Return the CSS class and the label of the catalog's verdict on `clip`, or of the neutral saving state. */
export function getVerdict(clip) {
  if (clip.is_saving || [...unsyncedSpans].some((span) => computeOverlap(span, clip) > MIN_OVERLAP_S))
    return { className: "saving", label: "saving…" };
  if (clip.kept && clip.is_accepted_proposal) return { className: "keep", label: `✓ ${formatReasons(["proposed"])}` };
  if (clip.kept)
    return { className: "keep", label: clip.approved && !clip.is_from_release_manifest ? "✓ kept by you" : `kept · ${clip.split}` };
  // The catalog lists the decisive reason first. The detail view shows all of them.
  const [firstReason] = clip.reasons;
  if (DUPLICATE_EXCLUSION_REASONS.includes(firstReason)) return { className: "reject", label: formatReasons([firstReason]) };
  if (firstReason !== "rejected") return { className: "auto-reject", label: formatReasons(clip.reasons) };
  const reasons = clip.reasons.filter((reason) => ["trimmed", "proposed"].includes(reason) || reviewReasons.includes(reason));
  return { className: "reject", label: `✕ ${formatReasons(reasons.length ? reasons : [firstReason])}` };
}

export const formatReasons = (reasons) => reasons.map((reason) => reasonLabels[reason] ?? reason).join(", ");

/** Return `clip`'s row in `clips`, else the untrimmed row that overlaps it most, else undefined. */
export function findOverlappingClip(clip, clips) {
  const getRank = (other) => (other.reasons.includes("trimmed") ? 0 : computeOverlap(clip, other));
  return (
    clips.find((other) => other.clip_id === clip.clip_id) ??
    clips.filter((other) => computeOverlap(clip, other) > MIN_OVERLAP_S).sort((first, second) => getRank(second) - getRank(first))[0]
  );
}

export function getTitle({ provenance }) {
  // An image sequence in `NAME/images` is titled NAME.
  return provenance.title ?? provenance.caption ?? provenance.input.replace(/\/images$/, "").split("/").pop();
}

export const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;

export const formatName = (name) => name.replaceAll("_", " ");

export const formatCount = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
