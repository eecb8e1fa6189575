// The episode browser. A model's text only ever becomes text nodes.
(() => {
  "use strict";
  const byId = (id) => document.getElementById(id);
  if (!byId("episode-data")) return;
  const { episodes, start } = JSON.parse(byId("episode-data").textContent);
  const rollouts = [...new Set(episodes.map((each) => each.rollout))];
  const PAGE = 18;
  const HINT = "Point at a token, or move to an episode and press the arrow keys, to read its numbers.";
  const MEASURES = { advantages: "Advantage", values: "Value", kl: "KL", log_probs: "Log-prob" };
  const ENDINGS = { length: "ran into the budget", stop_token: "stopped", environment_error: "the environment failed" };
  // As in phrases.py, so that a phrase finds the episodes that it was counted in.
  const WORD = /[\u3040-\u30ff\u3400-\u9fff]|[\p{L}\p{N}_]{1,40}(?:['\u2019][\p{L}\p{N}_]{1,4})?|\S/gu;
  const numbers = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, maximumFractionDigits: 3, roundingPriority: "lessPrecision", signDisplay: "negative" });
  const format = (value) => (value == null ? "none" : numbers.format(value));
  const total = (values) => values?.reduce((sum, value) => sum + (value ?? 0), 0);
  const length = (episode) => episode.is_action?.filter(Boolean).length ?? episode.text.length;
  const ending = (reason) => ENDINGS[reason] ?? reason.replaceAll("_", " ");
  const merit = (episode) => episode.score ?? -Infinity;
  const groupOf = (episode) => `${episode.rollout} ${episode.group}`;
  const has = (name) => episodes.some((each) => each[name]);
  const ORDERS = {
    "highest score": (a, b) => merit(b) - merit(a),
    "lowest score": (a, b) => merit(a) - merit(b),
    ...(has("kl") && { "highest KL": (a, b) => (total(b.kl) ?? 0) - (total(a.kl) ?? 0) }),
    longest: (a, b) => length(b) - length(a),
    shortest: (a, b) => length(a) - length(b),
    earliest: (a, b) => a.rollout - b.rollout,
  };

  function make(tag, className, ...children) {
    const element = document.createElement(tag);
    element.className = className;
    element.append(...children.filter((child) => child != null));
    return element;
  }

  // Colours. `shade` maps a value to -1 for full orange and 1 for full blue. A scale is the same in every rollout.

  function symmetricScale(measure, below, above, isCentred = false) {
    const values = episodes.flatMap((each) => each[measure] ?? []).filter((value) => value != null);
    const quantile = (list, share) => Float64Array.from(list).sort()[Math.floor(share * (list.length - 1))] ?? 0;
    const centre = isCentred ? quantile(values, 0.5) : 0;
    // Not the largest, or one outlier would leave all other tokens pale.
    const reach = Math.max(quantile(values.map((value) => Math.abs(value - centre)), 0.95), 0.01);
    const ends = [`${below} (${format(centre - reach)})`, `${above} (${format(centre + reach)})`];
    return { shade: (value) => (value - centre) / reach, ends };
  }

  const SCALES = {
    advantages: symmetricScale("advantages", "the update made it less likely", "likelier"),
    values: symmetricScale("values", "the critic expected less than usual", "more", true),
    kl: { shade: (nats) => nats, ends: ["less likely than under the reference (-1 nat)", "likelier (1 nat)"] },
    log_probs: { shade: (logProb) => Math.exp(logProb) - 1, ends: ["the policy found it unlikely (0%)", "certain (100%)"] },
  };

  // Searching. A query in quotes finds whole words in what the model wrote, and any other finds text anywhere.

  function searchFor(query) {
    const quoted = /^"(.+)"$/s.exec(query.trim());
    const wanted = quoted ? quoted[1] : query;
    if (!wanted.trim()) return null;
    const escaped = wanted.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
    const pattern = new RegExp(escaped.replace(/\s+/g, "[\\s\u21b5]+"), "giu");
    const spansOf = (text, regex) => [...text.matchAll(regex)].map((found) => [found.index, found.index + found[0].length]);
    function rangesIn(text) {
      const ranges = spansOf(text, pattern);
      if (!quoted || !ranges.length) return ranges;
      const edges = new Set(spansOf(text, WORD).flat());
      return ranges.filter((range) => range.every((edge) => edges.has(edge)));
    }
    return { rangesIn, isQuoted: Boolean(quoted) };
  }

  function isFound(episode, search) {
    const { prompt, text, tokens, messages } = episode;
    // The text may have lost the space with which its first token began.
    const everywhere = () => [prompt + text, `${prompt} ${text}`, tokens?.join(""), messages?.map(messageText).join(" ")];
    return (search.isQuoted ? [text] : everywhere()).some((each) => each && search.rangesIn(each).length);
  }

  // A match may run over several tokens, so the text nodes of `blocks` are searched as one text.
  function markMatches(blocks, search) {
    const nodes = [];
    for (const block of blocks) {
      const walker = document.createTreeWalker(block, NodeFilter.SHOW_TEXT);
      while (walker.nextNode()) nodes.push(walker.currentNode);
    }
    const ranges = search.rangesIn(nodes.map((node) => node.data).join("")).reverse();
    let offset = 0;
    for (const node of nodes) {
      const size = node.length;
      for (const [from, to] of ranges.filter(([from, to]) => size && from < offset + size && to > offset)) {
        const range = new Range();
        range.setStart(node, Math.max(from - offset, 0));
        range.setEnd(node, Math.min(to - offset, size));
        range.surroundContents(make("mark", ""));
      }
      offset += size;
    }
  }

  // One episode.

  function tokenSpan(episode, index) {
    const text = episode.tokens[index];
    const span = make("span", "token", text.replaceAll("\n", "\u21b5\n"));
    const value = episode[view.colour]?.[index];
    if (value != null) {
      const shade = SCALES[view.colour].shade(value);
      span.style.background = `rgb(var(${shade > 0 ? "--up" : "--down"}) / ${0.6 * Math.min(1, Math.abs(shade))})`;
    }
    span.describe = () => {
      const known = Object.entries({ ...MEASURES, rewards: "Reward" }).filter(([name]) => episode[name]);
      const figures = known.map(([name, label]) => make("span", "", `${label} `, make("b", "", format(episode[name][index]))));
      return [make("code", "", JSON.stringify(text)), ...figures];
    };
    return span;
  }

  function messageText(message) {
    const parts = Array.isArray(message.content) ? message.content.map((part) => part?.text) : [message.content];
    const calls = (message.tool_calls ?? []).map((call) => JSON.stringify(call.function ?? call));
    return [...parts, ...calls].filter(Boolean).join("\n");
  }

  const envTurn = (role, text) => make("div", "turn env", make("small", "role", role), make("div", "text", text));
  const sampledText = (episode, run) => make("div", "text sampled", ...run.indices.map((index) => tokenSpan(episode, index)));

  function messageTurn(message) {
    const role = message.role === "tool" ? `tool result${message.name ? `: ${message.name}` : ""}` : message.role;
    return envTurn(role, messageText(message));
  }

  function modelTurn(episode, run, role = "model") {
    const reward = episode.rewards && total(run.indices.map((index) => episode.rewards[index]));
    const pay = reward == null || episode.score == null ? null : make("small", "pay", `reward ${format(reward)}`);
    return make("div", "turn model", make("header", "", make("small", "role", role), pay), sampledText(episode, run));
  }

  // Splits the tokens from `from` to `to` into runs that the policy sampled, and runs that the env wrote.
  function runsOf(episode, from = 0, to = episode.tokens.length) {
    const runs = [];
    for (let index = from; index < to; index += 1) {
      const isAction = episode.is_action[index];
      if (runs.at(-1)?.isAction !== isAction) runs.push({ isAction, indices: [] });
      runs.at(-1).indices.push(index);
    }
    return runs;
  }

  function tokenTurns(episode, runs) {
    const written = (run) => run.indices.map((index) => episode.tokens[index]).join("");
    return runs.map((run) => (run.isAction ? modelTurn(episode, run) : envTurn("environment", written(run))));
  }

  // The first messages, and the turns after them. Messages read better than the template's tokens.
  function conversation(episode, runs) {
    const sampled = runs.filter((run) => run.isAction);
    const messages = episode.messages ?? [];
    const answers = messages.flatMap((message, index) => (message.role === "assistant" ? [index] : []));
    // In one context, further answers are examples in the prompt. In several, a program may have written them anywhere.
    const own = episode.segments?.length > 1 ? answers : answers.slice(-sampled.length);
    if (own.length !== sampled.length) return null;
    const turns = messages.map((message, index) => {
      if (!own.includes(index)) return messageTurn(message);
      const role = messages[index + 1]?.role === "tool" ? "model, calling a tool" : "model";
      return modelTurn(episode, sampled[own.indexOf(index)], role);
    });
    return { opening: turns.slice(0, own[0]), turns: turns.slice(own[0]) };
  }

  // Each context as the model read it, from where it leaves an earlier one.
  function contexts(episode, runsBySegment) {
    return episode.segments.map(({ parent, offset, after }, index) => {
      const fork = parent == null ? "starts afresh" : `forks from context ${parent + 1} after ${offset} tokens`;
      const title = make("h4", "", `Context ${index + 1}`, index ? make("small", "", ` ${fork}`) : null);
      const shared = after == null ? null : make("div", "shared", `\u2026${after}`);
      return make("div", "context", title, shared, ...tokenTurns(episode, runsBySegment[index]));
    });
  }

  function contentOf(episode) {
    if (!episode.tokens) return { turns: [make("div", "text sampled", episode.text)] };
    const starts = episode.segments?.map((segment) => segment.start) ?? [0];
    const runsBySegment = starts.map((from, index) => runsOf(episode, from, starts[index + 1]));
    const runs = runsBySegment.flat();
    const chat = conversation(episode, runs);
    if (starts.length === 1) {
      return chat ?? { turns: runs.length === 1 ? [sampledText(episode, runs[0])] : tokenTurns(episode, runs) };
    }
    const parts = contexts(episode, runsBySegment);
    if (!chat) return { turns: parts };
    const summary = make("summary", "", `The ${parts.length} contexts that the model read`);
    return { ...chat, turns: [...chat.turns, make("details", "contexts", summary, ...parts)] };
  }

  function fold(content, isToxic, summary) {
    return isToxic && !view.unfolded ? make("details", "toxic", make("summary", "", summary), content) : content;
  }

  function partsOf(episode) {
    const { opening, turns } = contentOf(episode);
    const body = make("div", "completion", ...turns, episode.error ? make("div", "warning text", episode.error) : null);
    if (episode.tokens) body.tabIndex = 0;
    const terms = Object.entries(episode.scores ?? {});
    const details = [
      episode.task,
      ...(terms.length > 1 ? terms.map(([name, value]) => `${name} ${format(value)}`) : []),
      episode.kl && `KL ${format(total(episode.kl))}`,
      episode.tokens && `${length(episode)} token${length(episode) === 1 ? "" : "s"}`,
      episode.finish_reason && ending(episode.finish_reason),
      view.everywhere && `rollout ${episode.rollout}`,
    ];
    const score = episode.score == null ? "not scored" : format(episode.score);
    const badge = ["best", "worst"].includes(episode.kept_as) ? make("span", "badge", episode.kept_as) : null;
    const images = (episode.images ?? []).map((src) => Object.assign(make("img", "thumbnail"), { src, alt: "An image of the episode" }));
    const prompt = make("div", "prompt", ...images, ...(opening ?? [make("div", "text", episode.prompt)]));
    return {
      head: make("header", "", make("b", "score", score), badge, make("small", "", details.filter(Boolean).join(" \u00b7 "))),
      prompt: fold(prompt, episode.toxic_prompt, "Prompt, which may be toxic"),
      body: fold(body, episode.toxic, "Toxic: click to show"),
    };
  }

  // The list.

  function card(episode) {
    const { head, prompt, body } = partsOf(episode);
    return make("article", "card", head, prompt, body);
  }

  function groupCards(shown) {
    const groups = new Map();
    for (const each of shown) groups.set(groupOf(each), [...(groups.get(groupOf(each)) ?? []), partsOf(each)]);
    return [...groups.values()].map((members) => {
      const cards = members.map(({ head, body }) => make("article", "card", head, body));
      return make("div", "group", members[0].prompt, make("div", "grid", ...cards));
    });
  }

  function drawList() {
    const search = searchFor(view.find);
    const found = episodes
      .filter((each) => view.everywhere || each.rollout === view.rollout)
      .filter((each) => !view.task || each.task === view.task)
      .filter((each) => !view.ending || each.finish_reason === view.ending)
      .filter((each) => !search || isFound(each, search))
      .sort(ORDERS[view.order]);
    const first = found.slice(0, view.limit);
    const begun = new Set(first.map(groupOf));
    const shown = view.grouped ? found.filter((each) => begun.has(groupOf(each))) : first;
    const cards = byId("cards");
    cards.className = view.grouped ? "" : "grid";
    cards.replaceChildren(...(view.grouped ? groupCards(shown) : shown.map(card)));
    for (const scope of search ? cards.querySelectorAll(search.isQuoted ? ".sampled" : ".card, .group > :first-child") : []) {
      markMatches(search.isQuoted ? [scope] : scope.querySelectorAll(".text"), search);
    }
    byId("count").textContent = found.length ? `${shown.length} of ${found.length} kept episodes. ${view.colour && HINT}` : "No kept episode matches.";
    byId("more").hidden = shown.length === found.length;
    byId("token").replaceChildren();
  }

  function drawControls() {
    for (const id of ["everywhere", "grouped", "unfolded"]) byId(id).checked = view[id];
    for (const id of ["find", "task", "ending", "order", "colour"]) byId(id).value = view[id];
    byId("rollout").value = rollouts.indexOf(view.rollout);
    byId("rollout").setAttribute("aria-valuetext", view.rollout);
    byId("rollout-name").value = view.everywhere ? "all" : view.rollout;
    const [low, high] = SCALES[view.colour]?.ends ?? [];
    byId("legend").replaceChildren(make("span", "", low), make("i", view.colour), make("span", "", high));
  }

  function selectToken(span) {
    document.querySelector(".token.current")?.classList.remove("current");
    span.classList.add("current");
    byId("token").replaceChildren(...span.describe());
  }

  function moveAmongTokens(event) {
    const spans = [...event.target.querySelectorAll(":scope.completion .token")].filter((span) => span.checkVisibility());
    const at = spans.findIndex((span) => span.classList.contains("current"));
    const next = { ArrowRight: at + 1, ArrowLeft: at - 1, Home: 0, End: spans.length - 1 }[event.key];
    if (next === undefined || !spans.length) return;
    event.preventDefault();
    const span = spans[Math.min(Math.max(next, 0), spans.length - 1)];
    selectToken(span);
    span.scrollIntoView({ block: "nearest" });
  }

  // The view. It is all that the controls and the list show, and the address holds what differs from the default.

  const colourable = Object.keys(MEASURES).filter(has);
  const CHOICES = {
    task: Object.fromEntries(episodes.filter((each) => each.task).map((each) => [each.task, each.task])),
    ending: Object.fromEntries(episodes.filter((each) => each.finish_reason).map((each) => [each.finish_reason, ending(each.finish_reason)])),
    order: Object.fromEntries(Object.keys(ORDERS).map((name) => [name, name])),
    colour: Object.fromEntries(colourable.map((name) => [name, MEASURES[name]])),
  };
  const withGroup = episodes.filter((each) => each.group != null);
  const DEFAULTS = {
    rollout: start,
    everywhere: false,
    find: "",
    task: "",
    ending: "",
    order: "highest score",
    grouped: new Set(withGroup.map(groupOf)).size < withGroup.length,
    unfolded: false,
    // A loss that uses no advantages leaves them all 0.
    colour: colourable.find((name) => episodes.some((each) => each[name]?.some(Boolean))) ?? "",
    limit: PAGE,
  };
  let view;

  const nearestRollout = (wanted) => rollouts.reduce((best, each) => (Math.abs(each - wanted) < Math.abs(best - wanted) ? each : best));

  function address() {
    return `#${new URLSearchParams(Object.entries(view).filter(([name, value]) => value !== DEFAULTS[name]))}`;
  }

  function readAddress() {
    view = { ...DEFAULTS };
    for (const [name, text] of new URLSearchParams(location.hash.slice(1))) {
      const value = { string: text, boolean: text === "true", number: Number(text) || DEFAULTS[name] }[typeof DEFAULTS[name]];
      if (Object.hasOwn(DEFAULTS, name) && (!CHOICES[name] || Object.hasOwn(CHOICES[name], text))) view[name] = value;
    }
    change({ rollout: nearestRollout(view.rollout), limit: view.limit });
  }

  function change(changes) {
    view = { ...view, limit: PAGE, ...changes };
    drawControls();
    drawList();
  }

  const remember = () => history.replaceState(null, "", address());

  // Goes to a section as a link does, so that Back returns to the view and the place before.
  function jump(section, changes) {
    if (changes) change(changes);
    history.pushState(null, "", address());
    byId(section).scrollIntoView();
    byId(section).tabIndex = -1;
    byId(section).focus({ preventScroll: true });
  }

  for (const [id, labels] of Object.entries(CHOICES)) {
    byId(id).append(...Object.entries(labels).map(([value, label]) => new Option(label, value)));
  }
  byId("colouring").hidden = !colourable.length;
  byId("task").parentNode.hidden = !has("task");
  byId("grouped").parentNode.hidden = !DEFAULTS.grouped;
  byId("unfolded").parentNode.hidden = !has("toxic_prompt");
  byId("rollout").max = rollouts.length - 1;
  readAddress();

  addEventListener("popstate", readAddress);
  byId("controls").addEventListener("submit", (event) => event.preventDefault());
  byId("controls").addEventListener("input", ({ target }) => {
    if (target.id === "rollout") return change({ rollout: rollouts[target.value], everywhere: false });
    change({ [target.id]: target.type === "checkbox" ? target.checked : target.value });
    return remember();
  });
  // Not while the slider moves: browsers limit how often the address may change.
  byId("rollout").addEventListener("change", remember);
  byId("more").addEventListener("click", () => {
    change({ limit: view.limit + PAGE });
    remember();
  });
  byId("cards").addEventListener("pointerover", (event) => {
    const span = event.target.closest(".token");
    if (span) selectToken(span);
  });
  byId("cards").addEventListener("keydown", moveAmongTokens);
  for (const link of document.querySelectorAll("nav a")) {
    link.addEventListener("click", (event) => {
      event.preventDefault();
      jump(link.hash.slice(1));
    });
  }
  for (const button of document.querySelectorAll("button.phrase")) {
    button.addEventListener("click", () => jump("episodes", { find: `"${button.textContent}"`, task: "", ending: "", everywhere: true }));
  }
  addEventListener("rollout", ({ detail }) => jump("episodes", { rollout: nearestRollout(detail), find: "", task: "", ending: "", everywhere: false }));
  byId("training")?.classList.add("clickable");
})();
