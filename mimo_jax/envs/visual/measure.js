// Runs beside a page, in a world that the page's own scripts cannot reach (browser_driver.py).

const MAX_LINES = 2000;
const LATE_SECONDS = 60;

function stopAnimations() {
  for (const svg of document.querySelectorAll("svg")) {
    svg.pauseAnimations?.(); // SVG's own are not among the document's.
    svg.setCurrentTime?.(LATE_SECONDS);
  }
  for (const animation of document.getAnimations()) {
    try {
      animation.finish();
    } catch {
      animation.cancel(); // It has no end.
    }
  }
}

function textNodes() {
  const walker = document.createTreeWalker(document, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) {
    if (walker.currentNode.parentElement?.checkVisibility({ visibilityProperty: true, opacityProperty: true })) {
      nodes.push(walker.currentNode);
    }
  }
  return nodes;
}

// The part of a box that the ancestors which clip their content leave to be seen.
function clipped(box, element) {
  let [left, top, right, bottom] = box;
  for (; element && element !== document.body; element = element.parentElement) {
    if (!(element instanceof HTMLElement) || element === document.documentElement) continue;
    const style = getComputedStyle(element);
    const edge = element.getBoundingClientRect();
    if (style.overflowX !== "visible") [left, right] = [Math.max(left, edge.left), Math.min(right, edge.right)];
    if (style.overflowY !== "visible") [top, bottom] = [Math.max(top, edge.top), Math.min(bottom, edge.bottom)];
  }
  return [left, top, right, bottom];
}

// Each run of text that is laid out, with a box for each of its lines.
function measure() {
  const runs = [];
  let lines = 0;
  for (const node of textNodes().filter((node) => node.data.trim())) {
    const range = document.createRange();
    range.selectNodeContents(node);
    const boxes = [...range.getClientRects()]
      .filter((box) => box.width > 0 && box.height > 0)
      .map((box) => [box.left, box.top, box.right, box.bottom]);
    if ((lines += boxes.length) > MAX_LINES) throw new RangeError("too much text");
    if (boxes.length) {
      runs.push({ text: node.data, boxes, shown: boxes.map((box) => clipped(box, node.parentElement)) });
    }
  }
  const root = document.documentElement;
  return { runs, overflows: root instanceof HTMLElement && root.scrollWidth > innerWidth + 1 };
}

// What then changes in the picture is the text that could be seen.
function hideText() {
  const sheet = new CSSStyleSheet();
  sheet.replaceSync(`
    * { -webkit-text-fill-color: transparent !important; -webkit-text-stroke-width: 0 !important;
        text-shadow: none !important; transition: none !important }
    text, tspan, textPath { fill: transparent !important; stroke: transparent !important }`);
  document.adoptedStyleSheets = [...document.adoptedStyleSheets, sheet];
  for (const element of document.querySelectorAll("*")) {
    if (getComputedStyle(element).backgroundClip === "text") {
      element.style.setProperty("background", "none", "important"); // Letters filled with a gradient.
    }
  }
}
