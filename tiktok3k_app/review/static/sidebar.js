// The search, the filters, the counts and the threshold sliders. A clip's verdict is kept or rejected, and a
// slider's effect is the verdicts that it would change. A model that is fitted to the reviewer's decisions
// gives the learned order (likely errors first), and proposals (verdicts to reverse). The overview is the
// server's summary of the dataset. The form field `like` is the id of a clip to find similar clips to.

import { coalesceCalls, getJson, postJson } from "./api.js";
import { formatName, reasonLabels, tagNames } from "./clips.js";
import { closeDetail } from "./detail.js";
import { $, createElement, setMessage, showToast } from "./dom.js";
import { PAGE_SIZE, filterListedIds, reorderUnshownClips, showClipIds } from "./grid.js";
import { isProposalFilter, setAcceptableIds } from "./proposals.js";

const TYPING_DELAY_MS = 200;

const form = $("#filters");
const narrowLayout = matchMedia("(max-width: 800px)");

let keptCount = 0;
let listedIdsHash = null;
let listedFirstPage = null;
let isListRequested = false;
let isApplying = false;
let typingTimer;

const listSliders = () => [...form.querySelectorAll("#sliders input")];
// A slider rounds the stored value to its step, so `dataset.initialValue` may differ from that value.
const isMoved = (slider) => slider.value !== slider.dataset.initialValue;
const getMovedThresholds = () => Object.fromEntries(listSliders().filter(isMoved).map(({ name, value }) => [name, value]));
const getFilters = () =>
  Object.fromEntries([...new FormData(form)].filter(([name, value]) => value && form.elements[name].type !== "range"));
const isListingEffect = () => ["newly_kept", "newly_rejected"].includes(form.show.value);
const isSearching = () => Boolean(form.search.value.trim() || form.like.value.trim());
const isLearnedOrder = () => form.sort.value === "error_probability" && !isSearching();
const getFirstPageKey = (clipIds = []) => clipIds.slice(0, PAGE_SIZE).join();
const createOption = (value, label) => createElement("option", { value }, label);

export function initializeSidebar(overview) {
  $("#dataset-name").textContent = overview.name;
  form.sort.append(...overview.sort_keys.map((name) => createOption(name, formatName(name))));
  for (const name of tagNames)
    $("#tag-filters").append(
      createElement("label", {}, formatName(name[0].toUpperCase() + name.slice(1)), createElement("select", { name: `tag.${name}` })),
    );
  for (const [name, { step }] of Object.entries(overview.sliders)) {
    const slider = createElement("input", { type: "range", name, min: 0, step });
    slider.dataset.initialValue = slider.value;
    $("#sliders").append(createElement("label", {}, formatName(name), createElement("output"), slider));
  }
  renderOverview(overview);
  return setFilters(Object.fromEntries(new URLSearchParams(location.hash.slice(1))));
}

/** Set the form fields that `filters` names, and list the matching clips. */
export function setFilters(filters) {
  for (const [name, value] of Object.entries(filters)) {
    const field = form.elements.namedItem(name);
    if (field?.type === "checkbox") field.checked = Boolean(value);
    else if (field?.matches("select, [type=search]")) field.value = value;
    if (field?.selectedIndex === -1) field.selectedIndex = 0; // `value` is not among the options
  }
  return reloadList();
}

export const clearTagFilters = () => tagNames.forEach((name) => (form[`tag.${name}`].value = ""));

/** Update the counts and the sliders after the server's verdicts have changed. The list keeps its clips. */
export async function refreshSidebar() {
  renderOverview(await getJson("overview"));
  // Not awaited: these may need a dry run of the filter rules, which must not delay the grid.
  runQuery();
  updateEffect();
}

/** Update the learned order and the listed proposals after the model was fitted again. */
export function refreshPredictions() {
  return isLearnedOrder() || isProposalFilter(form.show.value) ? runQuery() : undefined;
}

function reloadList() {
  history.replaceState(null, "", `#${new URLSearchParams(getFilters())}`);
  closeDetail();
  isListRequested = true;
  $("#grid").ariaBusy = "true";
  form.sort.disabled = isSearching(); // the results of a search are sorted by similarity
  if (form.search.value.trim()) $("#counts").textContent = "Searching…"; // the first search loads the text encoder
  setAcceptableIds("", []);
  return runQuery();
}

const runQuery = coalesceCalls(async () => {
  const shouldList = isListRequested;
  isListRequested = false;
  const needsIds = shouldList || isLearnedOrder() || isProposalFilter(form.show.value);
  const parameters = { ...getFilters(), ...getMovedThresholds(), ...(needsIds ? {} : { count_only: 1 }) };
  const result = await getJson("query", parameters).catch((error) => {
    if (isListRequested) return undefined;
    $("#grid").ariaBusy = "false";
    if (shouldList) $("#counts").textContent = "The list could not be updated.";
    throw error;
  });
  if (isListRequested) return;
  if (shouldList) [listedIdsHash, listedFirstPage] = [result.ids_hash, getFirstPageKey(result.clip_ids)];
  $("#counts").textContent = `${result.match_count.toLocaleString()} matching · ${keptCount.toLocaleString()} kept`;
  const isSameSet = result.ids_hash === listedIdsHash;
  const isSameOrder = !isLearnedOrder() || getFirstPageKey(result.clip_ids) === listedFirstPage;
  setMessage($("#reload-list"), isSameSet ? (isSameOrder ? "" : "Refresh order") : "Refresh list");
  if (shouldList) await showClipIds(result.clip_ids);
  else if (isLearnedOrder()) reorderUnshownClips(result.clip_ids);
  if (isProposalFilter(form.show.value) && !isListRequested) setAcceptableIds(form.show.value, filterListedIds(result.clip_ids));
});

/** Give `select` an option for each `[value, count]` of `counts`. Its selected value stays available. */
function fillCountOptions(select, counts, formatLabel = (value) => value) {
  const [selectedValue, countsByValue] = [select.value, new Map(counts)];
  if (selectedValue && !countsByValue.has(selectedValue)) countsByValue.set(selectedValue, 0);
  select.replaceChildren(
    createOption("", "any"),
    ...[...countsByValue].map(([value, count]) => createOption(value, `${formatLabel(value)} (${count})`)),
  );
  select.value = selectedValue;
}

function renderOverview(overview) {
  keptCount = overview.kept_count;
  fillCountOptions(form.reason, overview.reason_counts, (reason) => reasonLabels[reason] ?? reason);
  for (const name of tagNames) fillCountOptions(form[`tag.${name}`], overview.tag_counts[name] ?? []);
  for (const slider of listSliders()) {
    const { value, max } = overview.sliders[slider.name];
    const movedValue = isMoved(slider) ? slider.value : null;
    Object.assign(slider, { max: Math.max(max, value), value });
    Object.assign(slider.dataset, { storedValue: value, initialValue: slider.value });
    if (movedValue !== null) slider.value = movedValue;
  }
  renderSliders();
}

function renderSliders() {
  for (const slider of listSliders())
    slider.previousSibling.value = isMoved(slider) ? slider.value : slider.dataset.storedValue;
  const hasMoved = listSliders().some(isMoved);
  $("#sliders").disabled = isApplying;
  $("#apply").disabled = $("#reset").disabled = isApplying || !hasMoved;
  if (isApplying) setEffect("Applying…", true);
  else if (hasMoved) setEffect("Computing the effect…", true);
  else setEffect("Move a slider to preview its effect.");
}

function setEffect(text, isBusy = false) {
  $("#effect").textContent = text;
  $("#effect-progress").hidden = !isBusy;
}

const updateEffect = coalesceCalls(async () => {
  const thresholds = getMovedThresholds();
  if (isApplying || !Object.keys(thresholds).length) return;
  const text = await getJson("effect", thresholds).then(
    (effect) => `${effect.newly_kept_count.toLocaleString()} newly kept, ${effect.newly_rejected_count.toLocaleString()} newly rejected`,
    (error) => error.message,
  );
  if (!isApplying && JSON.stringify(thresholds) === JSON.stringify(getMovedThresholds())) setEffect(text);
});

function handleSliderChange() {
  renderSliders();
  updateEffect();
  if (isListingEffect()) reloadList();
}

async function applyThresholds() {
  const thresholds = getMovedThresholds();
  document.activeElement.blur();
  isApplying = true;
  renderSliders();
  try {
    await postJson("thresholds", thresholds);
    renderOverview(await getJson("overview"));
    await setFilters(isListingEffect() ? { show: "" } : {});
    showToast("Thresholds applied.");
  } finally {
    isApplying = false;
    renderSliders();
    updateEffect();
  }
}

function resetSliders() {
  document.activeElement.blur();
  for (const slider of listSliders()) slider.value = slider.dataset.initialValue;
  handleSliderChange();
}

const updateLayout = () => ($("#controls").open = !narrowLayout.matches);

function handleInput({ target }) {
  if (target.type === "range") return handleSliderChange();
  if (target === form.search) form.like.value = "";
  if (target === form.like) form.search.value = "";
  clearTimeout(typingTimer);
  // Each search text costs a run of the text encoder, so it is sent when the typing pauses.
  if (target === form.search) typingTimer = setTimeout(reloadList, TYPING_DELAY_MS);
  else return reloadList();
}

form.oninput = handleInput;
form.onsubmit = (event) => event.preventDefault();
form.onkeydown = ({ key, target }) => {
  if (key === "Enter" && target.type === "search") target.blur();
};
$("#apply").onclick = applyThresholds;
$("#reset").onclick = resetSliders;
$("#reload-list").onclick = reloadList;
narrowLayout.onchange = updateLayout;
updateLayout();
