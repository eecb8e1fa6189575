// Draws each element that holds a chart of charts.py.
(() => {
  "use strict";
  const COLOURS = 8;
  const HEIGHT = 170;
  // Pixels beyond its last point at which a line still gives a value.
  const REACH = 4;
  const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
  const colour = (index) => css(`--series-${index % COLOURS}`);
  const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });
  const percent = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 3 });

  function drawMarks(plot, marks) {
    const { ctx, bbox } = plot;
    const ratio = uPlot.pxRatio;
    const at = (value) => Math.min(Math.max(plot.valToPos(value, "x", true), bbox.left), bbox.left + bbox.width);
    ctx.save();
    ctx.font = `600 ${11 * ratio}px system-ui, sans-serif`;
    ctx.textBaseline = "top";
    ctx.fillStyle = css("--bad");
    Object.entries(marks).forEach(([label, value], line) => {
      const x = at(value);
      ctx.fillRect(x - ratio / 2, bbox.top, ratio, bbox.height);
      const isLate = x > bbox.left + bbox.width / 2;
      ctx.textAlign = isLate ? "right" : "left";
      ctx.fillText(label, x + (isLate ? -4 : 4) * ratio, bbox.top + (line - 1) * 13 * ratio);
    });
    ctx.restore();
  }

  // Draws each interval: as a band along a line, and as a bar through a dot.
  function drawBounds(plot, spec) {
    const { ctx, bbox } = plot;
    const at = (x, y) => [plot.valToPos(x, "x", true), plot.valToPos(y, "y", true)];
    ctx.save();
    ctx.clip(new Path2D(`M${bbox.left - 2} ${bbox.top}h${bbox.width + 4}v${bbox.height}h${-bbox.width - 4}z`));
    spec.series.forEach(({ bounds, style, colour: number }, index) => {
      if (!bounds.length || !plot.series[index + 1].show) return;
      const [lows, highs] = [1, 2].map((side) => bounds.map((each) => at(each[0], each[side])));
      const isBand = style !== "dots" && bounds.length > 1;
      ctx.fillStyle = colour(number);
      ctx.globalAlpha = isBand ? 0.09 : 0.4;
      if (isBand) ctx.fill(new Path2D(`M${[...lows, ...highs.reverse()].join("L")}z`));
      else lows.forEach(([x, y], point) => ctx.fillRect(x - uPlot.pxRatio, y, 2 * uPlot.pxRatio, highs[point][1] - y));
    });
    ctx.restore();
  }

  function range(low, high, spec) {
    if (spec.share) return [0, Math.min(1, Math.max(0.04, 1.1 * high))];
    if (low === high) return [low - 1, high + 1];
    // It makes room for intervals, but not for one so wide that the lines would be flat.
    const ends = spec.series.flatMap((each) => each.bounds.flatMap(([, ...both]) => both));
    const room = 0.6 * (high - low);
    return uPlot.rangeNum(Math.max(low - room, Math.min(low, ...ends)), Math.min(high + room, Math.max(high, ...ends)), 0.1, true);
  }

  // Picks the point whose value the legend gives for a series. uPlot's own choice is the nearest, however far.
  function pointAt(plot, series, nearest, isExact) {
    const [xs, ys] = [plot.data[0], plot.data[series]];
    if (series === 0) return nearest;
    if (isExact) return ys[nearest] == null ? null : nearest;
    const own = xs.flatMap((_, index) => (ys[index] == null ? [] : [index]));
    const offset = (index) => plot.valToPos(xs[index], "x") - plot.cursor.left;
    if (offset(own[0]) > REACH || offset(own.at(-1)) < -REACH) return null;
    return own.reduce((best, index) => (Math.abs(offset(index)) < Math.abs(offset(best)) ? index : best));
  }

  function draw(element) {
    const spec = JSON.parse(element.dataset.chart);
    const format = spec.share ? percent : short;
    const height = element.closest(".wide") ? 1.5 * HEIGHT : HEIGHT;
    const byRollout = spec.x === "Rollout";
    const axis = { stroke: () => css("--muted"), grid: { stroke: () => css("--line"), width: 1 }, ticks: { show: false } };
    const series = spec.series.map((each, index) => {
      const number = each.colour ?? index;
      const hasDots = each.style !== "line" || each.points[0].length === 1;
      return {
        label: each.label,
        stroke: () => colour(number),
        // Once the colours run out, dashes tell the lines apart.
        dash: number >= COLOURS ? [4 * Math.floor(number / COLOURS), 4] : undefined,
        width: 1.75,
        spanGaps: true,
        paths: each.style === "dots" ? () => null : undefined,
        points: { show: hasDots, size: 6, fill: () => colour(number) },
        value: (_, value) => (value == null ? "" : format.format(value)),
      };
    });
    const options = {
      width: element.clientWidth,
      height,
      padding: [16, 14, 0, 0],
      scales: { x: { time: false }, y: { range: (_, low, high) => range(low, high, spec) } },
      cursor: {
        y: false,
        drag: { x: false, click() {} },
        dataIdx: (plot, index, nearest) => pointAt(plot, index, nearest, byRollout),
        sync: byRollout ? { key: "rollout", setSeries: false } : undefined,
      },
      series: [{ label: spec.x, value: (_, value) => (value == null ? "" : value.toLocaleString("en")) }, ...series],
      axes: [
        {
          ...axis,
          size: 24,
          incrs: byRollout ? [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power)) : undefined,
          values: (_, ticks) => ticks.map(short.format),
        },
        { ...axis, size: 48, values: (_, ticks) => ticks.map(format.format) },
      ],
      hooks: { drawAxes: [(plot) => drawBounds(plot, spec)], draw: [(plot) => drawMarks(plot, spec.marks)] },
    };
    const plot = new uPlot(options, uPlot.join(spec.series.map((each) => each.points)), element);
    new ResizeObserver(() => plot.setSize({ width: element.clientWidth, height })).observe(element);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot.redraw());
    if (byRollout) {
      plot.over.addEventListener("click", (event) => {
        dispatchEvent(new CustomEvent("rollout", { detail: plot.posToVal(event.offsetX, "x") }));
      });
    }
  }

  document.querySelectorAll("[data-chart]").forEach(draw);
})();
