// Runs after the report's own script, uses the page as a person would, and leaves what it saw in the page.
const find = (selector) => document.querySelector(selector);
const canvas = find("canvas");

function pixels(colour) {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return new Uint32Array(data.buffer).filter((pixel) => pixel === colour).length;
}

function at(x, y, more) {
  const { left, top } = canvas.getBoundingClientRect();
  return { clientX: left + x, clientY: top + y, cancelable: true, ...more };
}

const tips = new Set();
for (let y = 0; y < canvas.clientHeight; y += 7) {
  for (let x = 0; x < canvas.clientWidth; x += 97) {
    canvas.dispatchEvent(new PointerEvent("pointermove", at(x, y)));
    if (!find(".tip").hidden) tips.add(find(".tip").textContent);
  }
}
canvas.dispatchEvent(new PointerEvent("pointerleave"));

const waitingPixels = pixels(0xff0b9ef5);
const views = [
  () => {},
  () => find("[data-zoom=in]").click(),
  () => canvas.dispatchEvent(new WheelEvent("wheel", at(400, 40, { deltaY: -100 }))),
  () => canvas.dispatchEvent(new PointerEvent("pointermove", at(400, 40, { buttons: 1, movementX: 80 }))),
  () => find("[data-zoom=all]").click(),
].map((act) => {
  act();
  return { words: find(".view").textContent, picture: canvas.toDataURL() };
});

document.body.textContent = `@${encodeURIComponent(JSON.stringify({
  text: document.body.innerText,
  headings: [...document.querySelectorAll("h2")].map((heading) => heading.textContent),
  counts: Object.fromEntries([".bar", ".late", "circle", ".cell", "img, b", "[src], [href]"]
    .map((selector) => [selector, document.querySelectorAll(selector).length])),
  tips: [...tips].join("\n"),
  waitingPixels,
  views: views.map((view) => view.words),
  pictures: views.map((view) => views.findIndex((other) => other.picture === view.picture)),
}))}@`;
