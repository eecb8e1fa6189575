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
  const ENDINGS = { length: "ran into the budget", stop_token: "stopped", stop_string: "stop string" };
  const numbers = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, maximumFractionDigits: 3, roundingPriority: "lessPrecision", signDisplay: "negative" });
  const format = (value) => (value == null ? "none" : numbers.format(value));
  const total = (values) => values?.reduce((sum, value) => sum + (value ?? 0), 0);
  const length = (episode) => episode.is_action?.filter(Boolean).length ?? episode.text.length;
  const ending = (reason) => ENDINGS[reason] ?? reason.replaceAll("_", " ");
  const merit = (episode) => episode.score ?? -Infinity;
  const plain = (text) => text.toLowerCase().replace(/\s+/g, " ");
  const groupOf = (episode) => `${episode.rollout} ${episode.group}`;
  const ORDERS = {
    "highest score": (a, b) => merit(b) - merit(a),
    "lowest score": (a, b) => merit(a) - merit(b),
    "highest KL": (a, b) => (total(b.kl) ?? 0) - (total(a.kl) ?? 0),
    longest: (a, b) => length(b) - length(a),
    shortest: (a, b) => length(a) - length(b),
    earliest: (a, b) => a.rollout - b.rollout,
  };
  let limit = PAGE;

  function make(tag, className, ...children) {
    const element = document.createElement(tag);
    element.className = className;
    element.append(...children.filter((child) => child != null));
    return element;
  }

  function fold(content, isToxic, summary) {
    if (!isToxic || byId("unfolded").checked) return content;
    return make("details", "toxic", make("summary", "", summary), content);
  }

  // From the episodes on show, so that one outlier does not leave all other tokens pale.
  function scaleOf(shown, measure) {
    const values = shown.flatMap((each) => each[measure] ?? []).filter((value) => value != null);
    const quantile = (list, share) => Float64Array.from(list).sort()[Math.floor(share * (list.length - 1))] ?? 0;
    const centre = measure === "values" ? quantile(values, 0.5) : 0;
    const reach = quantile(values.map((value) => Math.abs(value - centre)), 0.95);
    return { measure, centre, reach: Math.max(reach, 0.01) };
  }

  function tokenSpan(episode, index, scale) {
    const text = episode.tokens[index];
    const span = make("span", "token", text.replaceAll("\n", "\u21b5\n"));
    const value = episode[scale.measure]?.[index];
    if (value != null) {
      const strength = Math.min(1, Math.abs(value - scale.centre) / scale.reach);
      span.style.background = `rgb(var(${value > scale.centre ? "--up" : "--down"}) / ${0.6 * strength})`;
    }
    span.describe = () => {
      const known = Object.entries({ ...MEASURES, rewards: "Reward" }).filter(([name]) => episode[name]);
      const figures = known.map(([name, label]) => make("span", "", `${label} `, make("b", "", format(episode[name][index]))));
      return [make("code", "", JSON.stringify(text)), ...figures];
    };
    return span;
  }

  function turn(role, content, isModel = false) {
    return make("div", `turn ${isModel ? "model" : "env"}`, make("small", "role", role), make("div", "text", ...content));
  }

  function messageText(message) {
    const parts = Array.isArray(message.content) ? message.content.map((part) => part.text ?? "") : [message.content];
    const calls = (message.tool_calls ?? []).map((call) => JSON.stringify(call.function ?? call));
    return [...parts, ...calls].filter(Boolean).join("\n");
  }

  function messageTurn(message) {
    const role = message.role === "tool" ? `tool result${message.name ? `: ${message.name}` : ""}` : message.role;
    return turn(role, [messageText(message)]);
  }

  // The runs of tokens that the policy sampled, and of those that the env wrote.
  function runsOf(episode) {
    const runs = [];
    episode.is_action.forEach((isAction, index) => {
      if (runs.at(-1)?.isAction !== isAction) runs.push({ isAction, indices: [] });
      runs.at(-1).indices.push(index);
    });
    return runs;
  }

  // The opening, and the turns after it. Messages read better than the template's tokens, so they stand in for those.
  function conversation(episode, scale) {
    if (!episode.tokens) return { turns: [make("div", "text", episode.text)] };
    const runs = runsOf(episode);
    const spans = (run) => run.indices.map((index) => tokenSpan(episode, index, scale));
    const sampled = runs.filter((run) => run.isAction);
    const messages = episode.messages ?? [];
    const own = messages.flatMap((message, index) => (message.role === "assistant" ? [index] : [])).slice(-sampled.length);
    if (own.length === sampled.length) {
      const turns = messages.map((message, index) => {
        if (!own.includes(index)) return messageTurn(message);
        const role = messages[index + 1]?.role === "tool" ? "model, calling a tool" : "model";
        return turn(role, spans(sampled[own.indexOf(index)]), true);
      });
      return { opening: turns.slice(0, own[0]), turns: turns.slice(own[0]) };
    }
    if (runs.length === 1) return { turns: [make("div", "text", ...spans(runs[0]))] };
    const written = (run) => run.indices.map((index) => episode.tokens[index]);
    return { turns: runs.map((run) => (run.isAction ? turn("model", spans(run), true) : turn("environment", written(run)))) };
  }

  function promptOf(episode, opening) {
    const content = make("div", "prompt", ...(opening ?? [make("div", "text", episode.prompt)]));
    return fold(content, episode.toxic_prompt, "Prompt, which may be toxic");
  }

  function card(episode, scale) {
    const { opening, turns } = conversation(episode, scale);
    const body = make("div", "completion", ...turns);
    if (episode.tokens) body.tabIndex = 0;
    const terms = Object.entries(episode.scores ?? {});
    const details = [
      ...(terms.length > 1 ? terms.map(([name, value]) => `${name} ${format(value)}`) : []),
      episode.kl && `KL ${format(total(episode.kl))}`,
      episode.tokens && `${length(episode)} tokens`,
      episode.finish_reason && ending(episode.finish_reason),
      byId("everywhere").checked && `rollout ${episode.rollout}`,
    ];
    const score = merit(episode) === -Infinity ? "not scored" : format(merit(episode));
    const badge = ["best", "worst"].includes(episode.kept_as) ? make("span", "badge", episode.kept_as) : null;
    const head = make("header", "", make("b", "score", score), badge, make("small", "", details.filter(Boolean).join(" \u00b7 ")));
    return { head, prompt: promptOf(episode, opening), body: fold(body, episode.toxic, "Toxic: click to show") };
  }

  function matching() {
    const wanted = plain(byId("find").value);
    const reason = byId("ending").value;
    const rollout = rollouts[byId("rollout").value];
    const texts = (each) => [each.prompt, each.text, ...(each.messages ?? []).map(messageText)];
    return episodes
      .filter((each) => byId("everywhere").checked || each.rollout === rollout)
      .filter((each) => !reason || each.finish_reason === reason)
      .filter((each) => !wanted || texts(each).some((text) => plain(text).includes(wanted)))
      .sort(ORDERS[byId("order").value]);
  }

  function grouped(shown, scale) {
    const groups = new Map();
    for (const episode of shown) groups.set(groupOf(episode), [...(groups.get(groupOf(episode)) ?? []), card(episode, scale)]);
    return [...groups.values()].map((cards) => {
      const members = cards.map(({ head, body }) => make("article", "card", head, body));
      return make("div", "group", cards[0].prompt, make("div", "grid", ...members));
    });
  }

  function render() {
    const found = matching();
    const isGrouped = byId("grouped").checked;
    const first = found.slice(0, limit);
    const begun = new Set(first.map(groupOf));
    const shown = isGrouped ? found.filter((each) => begun.has(groupOf(each))) : first;
    const scale = scaleOf(shown, document.querySelector("#colours :checked")?.value);
    const single = (each) => make("article", "card", ...Object.values(card(each, scale)));
    byId("cards").className = isGrouped ? "" : "grid";
    byId("cards").replaceChildren(...(isGrouped ? grouped(shown, scale) : shown.map(single)));
    byId("count").textContent = found.length ? `${shown.length} of ${found.length} kept episodes. ${scale.measure ? HINT : ""}` : "No kept episode matches.";
    byId("more").hidden = shown.length === found.length;
    byId("rollout-name").value = byId("everywhere").checked ? "all" : rollouts[byId("rollout").value];
    byId("rollout").setAttribute("aria-valuetext", rollouts[byId("rollout").value]);
    byId("scale").className = scale.measure ?? "";
    byId("scale").firstChild.textContent = format(scale.centre - scale.reach);
    byId("scale").lastChild.textContent = format(scale.measure === "log_probs" ? 0 : scale.centre + scale.reach);
    byId("token").replaceChildren();
  }

  function select(span) {
    document.querySelector(".token.current")?.classList.remove("current");
    span.classList.add("current");
    byId("token").replaceChildren(...span.describe());
  }

  function moveAmongTokens(event) {
    const spans = [...event.target.querySelectorAll(":scope.completion .token")];
    const at = spans.findIndex((span) => span.classList.contains("current"));
    const next = { ArrowRight: at + 1, ArrowLeft: at - 1, Home: 0, End: spans.length - 1 }[event.key];
    if (next === undefined || !spans.length) return;
    event.preventDefault();
    const span = spans[Math.min(Math.max(next, 0), spans.length - 1)];
    select(span);
    span.scrollIntoView({ block: "nearest" });
  }

  function show(changes) {
    for (const [id, value] of Object.entries(changes)) byId(id)[typeof value === "boolean" ? "checked" : "value"] = value;
    limit = PAGE;
    render();
    byId("episodes").scrollIntoView();
    byId("rollout").focus({ preventScroll: true });
  }

  function setUpControls() {
    const has = (name) => episodes.some((each) => each[name]);
    const measures = Object.keys(MEASURES).filter(has);
    // A loss that uses no advantages leaves them all 0.
    const chosen = measures.find((name) => episodes.some((each) => each[name]?.some(Boolean)));
    for (const name of measures) {
      const input = Object.assign(make("input", ""), { type: "radio", name: "colour", value: name, checked: name === chosen });
      byId("colours").append(make("label", "", input, MEASURES[name]));
    }
    byId("colours").parentNode.hidden = !measures.length;
    byId("order").append(...Object.keys(ORDERS).filter((name) => name !== "highest KL" || has("kl")).map((name) => new Option(name)));
    const reasons = new Set(episodes.map((each) => each.finish_reason).filter(Boolean));
    byId("ending").append(...[...reasons].map((reason) => new Option(ending(reason), reason)));
    const withGroup = episodes.filter((each) => each.group != null);
    const hasGroups = new Set(withGroup.map(groupOf)).size < withGroup.length;
    byId("grouped").checked = hasGroups;
    byId("grouped").parentNode.hidden = !hasGroups;
    byId("unfolded").parentNode.hidden = !has("toxic_prompt");
    byId("rollout").max = rollouts.length - 1;
    byId("rollout").value = rollouts.indexOf(start);
  }

  setUpControls();
  render();
  byId("controls").addEventListener("submit", (event) => event.preventDefault());
  byId("controls").addEventListener("input", (event) => {
    if (event.target.id === "rollout") byId("everywhere").checked = false;
    limit = PAGE;
    render();
  });
  byId("more").addEventListener("click", () => {
    limit += PAGE;
    render();
  });
  byId("cards").addEventListener("pointerover", (event) => event.target.describe && select(event.target));
  byId("cards").addEventListener("keydown", moveAmongTokens);
  for (const button of document.querySelectorAll("button.phrase")) {
    button.addEventListener("click", () => show({ find: button.textContent, everywhere: true, ending: "" }));
  }
  addEventListener("rollout", ({ detail }) => {
    const distances = rollouts.map((rollout) => Math.abs(rollout - detail));
    show({ rollout: distances.indexOf(Math.min(...distances)), everywhere: false });
  });
})();
