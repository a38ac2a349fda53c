"use strict";
// Labels and file names reach the page only as text nodes, never as markup.

const BATCH = 48; // cards are made as the reader nears them
const byId = (id) => document.getElementById(id);
const { images, total, kinds, classes, findings } = JSON.parse(byId("data").textContent);
const cards = byId("cards");
const filter = { kind: null, label: null };
let shown = [];
let current = 0;
let remembers = true;

const number = (count) => count.toLocaleString("en");
const counted = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

// Each choice is stored under its finding's key, so it also outlives a new report of the same labels.
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    remembers = false;
    return null;
  }
}
const storageKey = (finding) => `roicli-review-${finding.key}`;

function question({ kind, label, suggestedLabel }) {
  const [present, suggested] = [classes[label]?.name, classes[suggestedLabel]?.name];
  return {
    "wrong-label": `Change ${present} to ${suggested}`,
    "not-an-object": `Remove this ${present}`,
    loose: `Move this ${present}’s box`,
    missing: `Add this ${suggested}`,
    duplicate: `Remove this second ${present}`,
  }[kind];
}

function place(shape, [left, top, right, bottom]) {
  const sides = { x: left, y: top, width: right - left, height: bottom - top };
  for (const [name, value] of Object.entries(sides)) shape.setAttribute(name, value);
  return sides;
}

function draw(svg, finding) {
  const [image, blank] = svg.children;
  image.setAttribute("href", finding.picture);
  svg.setAttribute("viewBox", Object.values(place(image, finding.view)).join(" "));
  const outlines = finding.neighbours.map((box) => ["neighbour", box]);
  outlines.push(["present", finding.box], ["suggested", finding.suggestedBox]);
  for (const [role, box] of outlines.filter(([, box]) => box)) {
    const outline = svg.appendChild(blank.cloneNode());
    outline.setAttribute("class", role);
    place(outline, box);
  }
  blank.remove();
}

function makeCard(finding, index) {
  const card = byId("card").content.firstElementChild.cloneNode(true);
  const { name, examples } = classes[finding.suggestedLabel ?? finding.label];
  const texts = {
    ".kind span": finding.kind,
    ".confidence": `confidence ${finding.confidence.toFixed(2)}`,
    h2: question(finding),
    ".place": finding.place,
    ".examples p": examples.length ? `Trusted examples of ${name}` : "",
  };
  for (const [part, text] of Object.entries(texts)) card.querySelector(part).textContent = text;
  draw(card.querySelector("svg"), finding);
  card.querySelector(".examples").append(...examples.map((src) => element("img", { src, alt: name })));
  card.addEventListener("focusin", () => mark(index));
  for (const button of card.querySelectorAll("button")) {
    button.addEventListener("click", () => {
      mark(index);
      choose(finding.choice === button.value ? null : button.value);
    });
  }
  showChoice(card, finding);
  return card;
}

function makeCardsUpTo(count) {
  for (let index = cards.childElementCount; index < Math.min(count, shown.length); index++) {
    cards.append(makeCard(shown[index], index));
  }
}

function makeCardsInReach() {
  const isNear = () => byId("end").getBoundingClientRect().top < 3 * innerHeight;
  while (cards.childElementCount < shown.length && isNear()) {
    makeCardsUpTo(cards.childElementCount + BATCH);
  }
}

function showChoice(card, { choice }) {
  for (const button of card.querySelectorAll("button")) {
    button.setAttribute("aria-pressed", choice === button.value);
    card.classList.toggle(button.value, choice === button.value);
  }
}

function mark(index) {
  cards.querySelector(".current")?.classList.remove("current");
  current = Math.max(0, Math.min(index, shown.length - 1));
  makeCardsUpTo(current + 1);
  cards.children[current]?.classList.add("current");
}

function move(step) {
  mark(current + step);
  cards.children[current]?.focus({ preventScroll: true });
  cards.children[current]?.scrollIntoView({ block: "nearest" });
}

function choose(choice) {
  const finding = shown[current];
  if (!finding) return;
  finding.choice = choice;
  const key = storageKey(finding);
  withStorage((storage) => (choice ? storage.setItem(key, choice) : storage.removeItem(key)));
  showChoice(cards.children[current], finding);
  showTally();
}

function undo() {
  if (!shown[current]?.choice) move(-1); // a key that chooses has moved on already
  choose(null);
}

const withChoice = (choice) => findings.filter((finding) => finding.choice === choice);

function showTally() {
  const [accepted, rejected, open] = ["accepted", "rejected", null].map((own) => withChoice(own).length);
  byId("tally").textContent =
    `${number(accepted)} accepted, ${number(rejected)} rejected, ${number(open)} to go` +
    (remembers ? "" : ". This browser will forget them, so save before you leave.");
  byId("save").disabled = !accepted;
}

function save() {
  const href = URL.createObjectURL(new Blob(withChoice("accepted").map(({ line }) => line)));
  element("a", { href, download: "accepted.jsonl" }).click();
}

function fits(finding, { kind, label }) {
  const hasLabel = label === null || finding.label === label || finding.suggestedLabel === label;
  return hasLabel && (kind === null || finding.kind === kind);
}

// Each chip counts the findings that pressing it would show.
const chips = [];
function addChip(group, field, value, name, title = "") {
  const count = element("b");
  const chip = byId(group).appendChild(element("button", { type: "button", title }));
  chip.append(name, count);
  chip.addEventListener("click", () => {
    filter[field] = filter[field] === value ? null : value;
    showFiltered();
  });
  chips.push(() => {
    const wanted = { ...filter, [field]: value };
    count.textContent = number(findings.filter((finding) => fits(finding, wanted)).length);
    chip.setAttribute("aria-pressed", filter[field] === value);
  });
}

function showFiltered() {
  shown = findings.filter((finding) => fits(finding, filter));
  for (const update of chips) update();
  byId("nothing").hidden = shown.length > 0;
  cards.replaceChildren();
  mark(shown.findIndex((finding) => !finding.choice));
  makeCardsInReach();
}

function showHeader() {
  const boxes = classes.reduce((sum, own) => sum + own.boxes, 0);
  byId("summary").textContent =
    `${counted(total, "finding")} among ${counted(boxes, "box", "boxes")} in ${counted(images, "image")}` +
    (total > findings.length
      ? `. Only the ${number(findings.length)} most certain are shown and counted here; a .jsonl or .csv holds them all.`
      : ", the most certain first.");
  addChip("kinds", "kind", null, "All kinds");
  for (const kind of kinds) addChip("kinds", "kind", kind, kind);
  addChip("classes", "label", null, "All classes");
  const counts = classes.map((_, label) => findings.filter((own) => fits(own, { kind: null, label })).length);
  for (const label of [...classes.keys()].sort((one, other) => counts[other] - counts[one])) {
    addChip("classes", "label", label, classes[label].name, counted(classes[label].boxes, "box", "boxes"));
  }
  const unjudged = classes.filter((own) => !own.judged).map((own) => own.name);
  byId("unjudged").textContent = `Too few boxes to judge: ${unjudged.join(", ")}.`;
  byId("unjudged").hidden = !unjudged.length;
}

const KEYS = {
  a: () => (choose("accepted"), move(1)),
  r: () => (choose("rejected"), move(1)),
  u: undo,
  arrowright: () => move(1),
  arrowleft: () => move(-1),
};
addEventListener("keydown", (event) => {
  const action = KEYS[event.key.toLowerCase()];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
});
addEventListener("scroll", makeCardsInReach, { passive: true });
addEventListener("resize", makeCardsInReach);
byId("save").addEventListener("click", save);

for (const finding of findings) {
  finding.choice = withStorage((storage) => storage.getItem(storageKey(finding)));
}
showHeader();
showFiltered();
showTally();
