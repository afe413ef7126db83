// Draws each job's timeline. Text from the trace only ever goes to `textContent` and `fillText`.
"use strict";

const LABELS = 96, AXIS = 22, GAP = 7, MAX_LANES = 4, TALLEST = 8000;
const HEIGHTS = { slices: 20, range: 15, call: 20, device: 10 };
const STATES = ["", "failed", "never ended"];

const style = getComputedStyle(document.documentElement);
const colours = Object.fromEntries(
  ["waiting", "moving", "outside", "range", "device", "failed", "ink", "faint"]
    .map((name) => [name, style.getPropertyValue(`--${name}`)]));

function scaled(value, step, units) {
  const power = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log(value) / Math.log(step))));
  return `${Number((value / step ** power).toPrecision(3))} ${units[power]}`;
}
const duration = (nanoseconds) => scaled(nanoseconds, 1000, ["ns", "µs", "ms", "s"]);
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB"]);

// A moment, with as many digits as tell it from one that is `step` later.
function moment(time, step, latest) {
  const [unit, name] = latest >= 1e9 ? [1e9, "s"] : latest >= 1e6 ? [1e6, "ms"] : [1e3, "µs"];
  return `${(time / unit).toFixed(Math.max(0, Math.ceil(Math.log10(unit / step) - 1e-9)))} ${name}`;
}

// Spreads events that overlap over several lanes.
function lanesOf(type, events) {
  const lanes = [];
  for (const event of events.sort((one, other) => one.start - other.start || other.length - one.length)) {
    let lane = lanes.find((lane) => lane.end <= event.start);
    if (!lane && lanes.length < MAX_LANES) lanes.push(lane = { type, events: [] });
    lane ??= lanes.at(-1);
    lane.events.push(event);
    lane.end = event.start + event.length;
  }
  return lanes;
}

function rowOf(rank, data) {
  const calls = rank.calls.map(([start, length, waited, kind, bytes, number, comm, peer, link, isWork, state]) => (
    { start, length, waited, kind: data.kinds[kind], bytes, number, comm: data.comms[comm], peer, link, isWork, state }));
  const ranges = rank.ranges.map(([start, length, name, hasEnded]) => ({ start, length, name, hasEnded }));
  const hostLanes = lanesOf("call", calls.filter((call) => !call.isWork));
  const lanes = [
    ...rank.slices.length ? [{ type: "slices", events: [] }] : [],
    ...lanesOf("range", ranges),
    ...hostLanes.length ? hostLanes : [{ type: "call", events: [] }],
    ...lanesOf("device", calls.filter((call) => call.isWork)),
  ];
  return { ...rank, lanes };
}

function details(row, event) {
  if (!event.kind) return `${event.name}\n${duration(event.length)} on rank ${row.number}${event.hasEnded ? "" : ", never ended"}`;
  const { name, dtype, op, algorithm, transport, device } = event.kind;
  const partner = { send: "to rank", recv: "from rank" }[name] ?? "root";
  const lines = [
    [`${name} #${event.number} on rank ${row.number}`, STATES[event.state]],
    [`${size(event.bytes)} ${dtype}`, op, event.peer !== null && `${partner} ${event.peer}`, algorithm, transport, device],
    event.isWork
      ? [`the device worked for ${duration(event.length)}`]
      : [`waited ${duration(event.waited)}`, `moved data for ${duration(event.length - event.waited)}`],
    [`communicator ${event.comm}`],
  ];
  return lines.map((parts) => parts.filter(Boolean).join(", ")).join("\n");
}

class Timeline {
  constructor(root) {
    this.root = root;
    this.data = JSON.parse(root.querySelector("script").textContent);
    this.canvas = root.querySelector("canvas");
    this.pen = this.canvas.getContext("2d");
    this.rows = this.data.ranks.map((rank) => rowOf(rank, this.data));
    this.layOut();
    this.listen();
    this.show(0, this.data.duration);
  }

  layOut() {
    const lanes = this.rows.flatMap((row) => row.lanes);
    const wanted = lanes.reduce((sum, lane) => sum + HEIGHTS[lane.type] + 1, GAP * this.rows.length);
    const scale = Math.min(1, TALLEST / wanted);
    this.height = AXIS;
    for (const row of this.rows) {
      row.top = this.height;
      for (const lane of row.lanes) {
        [lane.top, lane.height] = [this.height, HEIGHTS[lane.type] * scale];
        this.height += lane.height + scale;
      }
      row.bottom = this.height;
      this.height += GAP * scale;
    }
    for (const entry of this.root.querySelectorAll("[data-for]")) {
      const isUsed = (lane) => entry.dataset.for === "failed" ? lane.events.some((event) => event.state) : lane.type === entry.dataset.for;
      entry.hidden = !lanes.some(isUsed);
    }
    this.root.querySelector("[data-zoom=stop]").hidden = this.data.stop === null;
  }

  listen() {
    const { canvas, data } = this;
    const actions = {
      in: () => this.zoom(1 / 3, this.from + this.span / 2),
      out: () => this.zoom(3, this.from + this.span / 2),
      all: () => this.show(0, data.duration),
      stop: () => this.show(data.stop - (data.duration - data.stop), 2 * (data.duration - data.stop)),
    };
    for (const button of this.root.querySelectorAll("button")) button.onclick = actions[button.dataset.zoom];
    canvas.addEventListener("wheel", (event) => {
      if (event.offsetX < LABELS) return;
      event.preventDefault();
      this.zoom(Math.exp(Math.sign(event.deltaY) * Math.min(0.4, Math.abs(event.deltaY) / 100)), this.timeAt(event.offsetX));
    }, { passive: false });
    canvas.onpointermove = (event) => {
      if (event.buttons) this.show(this.from - event.movementX * this.span / this.width, this.span);
      else this.point(event);
    };
    canvas.onpointerleave = () => this.point(null);
    addEventListener("resize", () => this.draw());
  }

  get width() { return Math.max(1, this.pixels - LABELS); }
  timeAt(x) { return this.from + (x - LABELS) * this.span / this.width; }
  xOf(time) { return LABELS + (time - this.from) * this.width / this.span; }

  zoom(factor, fixed) {
    const span = Math.max(100, this.span * factor);
    this.show(fixed - (fixed - this.from) * span / this.span, span);
  }

  show(from, span) {
    this.span = Math.min(Math.max(100, span), this.data.duration);
    this.from = Math.max(0, Math.min(from, this.data.duration - this.span));
    const part = this.span < this.data.duration ? `${duration(this.span)} of ` : "all ";
    this.root.querySelector(".view").textContent = `Showing ${part}${duration(this.data.duration)}.`;
    this.draw();
  }

  point(pointer) {
    const isUnder = (top, bottom) => pointer && pointer.offsetX >= LABELS && pointer.offsetY >= top && pointer.offsetY < bottom;
    const row = this.rows.find((row) => isUnder(row.top, row.bottom));
    const lane = row?.lanes.find((lane) => isUnder(lane.top, lane.top + lane.height));
    const within = (slack) => lane?.events.findLast((event) =>
      this.xOf(event.start) - slack <= pointer.offsetX && pointer.offsetX <= this.xOf(event.start + event.length) + slack);
    const event = within(0) ?? within(3), tip = this.root.querySelector(".tip");
    tip.hidden = !event;
    if (event) {
      tip.textContent = details(row, event);
      tip.style.left = `${Math.max(0, Math.min(pointer.clientX + 12, innerWidth - 440))}px`;
      tip.style.top = `${pointer.clientY + 14}px`;
    }
    if (this.link !== event?.link) {
      this.link = event?.link;
      this.draw();
    }
  }

  // Fills a stretch of time in a lane, and gives its visible left edge and width.
  box(colour, lane, start, length, least) {
    const left = Math.max(LABELS, this.xOf(start)), right = Math.min(this.pixels, this.xOf(start + length));
    const width = Math.max(least, right - left);
    this.pen.fillStyle = colours[colour];
    if (width > 0 && right >= LABELS) this.pen.fillRect(left, lane.top, width, lane.height);
    return [left, width];
  }

  drawEvent(lane, event, isSparse) {
    const { pen } = this, least = isSparse ? 1 : 0.05;
    const colour = event.state ? "failed" : lane.type === "call" ? "waiting" : lane.type;
    const [left, width] = this.box(colour, lane, event.start, event.length, least);
    if (colour === "waiting") this.box("moving", lane, event.start + event.waited, event.length - event.waited, least);
    if (lane.type === "range" && width > 4) pen.clearRect(left + width - 1, lane.top, 1, lane.height);
    if (event.link !== undefined && event.link === this.link) pen.strokeRect(left, lane.top, width, lane.height);
    const name = width > 30 && lane.height >= 14 && (event.name ?? event.kind.name).slice(0, 100);
    if (name && pen.measureText(name).width < width - 6) {
      pen.fillStyle = colour === "failed" || event.waited < event.length / 2 ? "#fff" : colours.ink;
      pen.fillText(name, left + 3, lane.top + lane.height / 2 + 1);
    }
  }

  drawSlices(lane, slices) {
    const length = this.data.duration / slices.length;
    slices.forEach(([waiting, moving], at) => {
      const part = (below, share) => ({ top: lane.top + lane.height * (100 - below - share) / 100, height: lane.height * share / 100 });
      this.box("waiting", part(0, waiting), at * length, length, 0);
      this.box("moving", part(waiting, moving), at * length, length, 0);
    });
  }

  drawAxis() {
    const { pen } = this, rough = 130 * this.span / this.width, power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
    pen.fillStyle = colours.faint;
    for (let tick = Math.ceil(this.from / step); tick * step <= this.from + this.span && tick < 2 ** 52; tick++) {
      pen.fillRect(this.xOf(tick * step), 4, 1, AXIS - 6);
      const [label, x] = [moment(tick * step, step, this.from + this.span), this.xOf(tick * step) + 4];
      if (x + pen.measureText(label).width < this.pixels) pen.fillText(label, x, 10);
    }
  }

  draw() {
    const { canvas, pen } = this, to = this.from + this.span;
    canvas.style.height = `${this.height}px`;
    this.pixels = canvas.clientWidth;
    [canvas.width, canvas.height] = [this.pixels * devicePixelRatio, this.height * devicePixelRatio];
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle", strokeStyle: colours.ink, lineWidth: 2 });
    this.drawAxis();
    let labelled = -Infinity;
    for (const row of this.rows) {
      if (row.isLate || row.top >= labelled + 12) {
        pen.font = `${row.isLate ? "bold " : ""}12px system-ui, sans-serif`;
        pen.fillStyle = row.isLate ? colours.failed : colours.ink;
        pen.fillText(`rank ${row.number}${row.isLate ? " (late)" : ""}`, 0, (row.top + row.bottom) / 2, LABELS - 4);
        labelled = row.top;
      }
      pen.font = "11px system-ui, sans-serif";
      for (const lane of row.lanes) {
        if (lane.type === "call" || lane.type === "slices") this.box("outside", lane, 0, row.end, 0);
        if (lane.type === "slices") this.drawSlices(lane, row.slices);
        const visible = lane.events.filter((event) => event.start <= to && event.start + event.length >= this.from);
        for (const event of visible) this.drawEvent(lane, event, visible.length < this.width / 2);
      }
    }
  }
}

for (const root of document.querySelectorAll(".timeline")) new Timeline(root);
