// Words for states, times, money and paths.

const REASONS = {
  backend_shutdown: "kandev-trio was shut down.",
  backend_crash: "kandev-trio ended without warning.",
  lease_expired: "No daemon came back in time.",
  machine_shutdown: "Its machine, job or agent runtime was shut down.",
  agentctl_exited: "The agent runtime stopped.",
  earlier_turn_failed: "An earlier turn failed.",
  budget: "A cap was reached.",
  retry_expired: "The time for retries ran out.",
  feedback: "You interrupted it with a message.",
  merge_failed: "",
  check_failed: "",
  invalid_output: "",
  timeout: "It timed out.",
  agent: "The agent cancelled it.",
  refusal: "The agent refused.",
  max_tokens: "It reached the token limit.",
  max_turn_requests: "It reached the agent's limit of requests.",
  user: "",
  end_turn: "",
};

export const POLICIES = {
  ask: "Ask me each time",
  reads: "Allow reads, ask about the rest",
  allow: "Allow everything",
  deny: "Deny everything",
};

const OUTCOMES = {
  completed: { label: "Completed", icon: "check" },
  cancelled: { label: "Cancelled", icon: "dash" },
  stopped: { label: "Stopped", icon: "pause" },
  failed: { label: "Failed", icon: "error" },
};

export const reason = (code) => REASONS[code] ?? code;
export const needsPerson = (session) => Boolean(session.attention) && !session.archived;

/** Of a turn that has ended. */
export function outcome({ outcome: name, reason: code }) {
  if (code === "check_failed") return { label: "Check failed", icon: "cross" };
  if (code === "merge_failed") return { label: "Not merged", icon: "cross" };
  if (code === "invalid_output") return { label: "Invalid output", icon: "cross" };
  return OUTCOMES[name] ?? { label: name, icon: "circle" };
}

/** A failure that a follow-up goes on from is history, and not red. */
export const alarms = (turn) => Boolean(turn.error) && !turn.followed_by;

const NEEDS = {
  approval: { tone: "asking", label: "Needs approval", icon: "shield" },
  failed: { tone: "failed", label: "Failed", icon: "error" },
  budget: { tone: "asking", label: "Cap reached", icon: "pause" },
  check_failed: { tone: "asking", label: "Check failed", icon: "warning" },
  stopped: { tone: "stopped", label: "Stopped", icon: "pause" },
  stalled: { tone: "asking", label: "Stalled", icon: "clock" },
  denied: { tone: "asking", label: "Permission denied", icon: "shield" },
};

export function status({ attention, state, waiting, waiting_reason: why, link_down: linkDown, archived, retry_at: retryAt, missed_permissions: missed, failed_check: failedCheck }) {
  if (archived) return { tone: "idle", label: "Archived", icon: "archive" };
  if (linkDown && attention !== "approval") return { tone: "waiting", label: "Machine not answering", icon: "warning" };
  if (attention === "missed_approval") return { tone: "asking", label: `${count(missed, "approval")} missed`, icon: "clock" };
  if (attention === "check_failed" && failedCheck === "invalid_output") return { ...NEEDS.check_failed, label: "Invalid output" };
  if (attention) {
    const label = attention[0].toUpperCase() + attention.slice(1).replaceAll("_", " ");
    return NEEDS[attention] ?? { tone: "asking", label, icon: "warning" };
  }
  if (state !== "running") return { tone: "idle", label: "Idle", icon: "circle" };
  if (retryAt) return { tone: "waiting", label: `Retry at ${clock(retryAt)}`, icon: "clock" };
  if (waiting) return { tone: "waiting", label: why ? "Waiting for its job" : "Waiting", icon: "clock" };
  return { tone: "running", label: "Running", icon: "spinner" };
}

const TASK_CHARACTERS = 500;
export const task = ({ task: start, title }) => (start && [...start].length === TASK_CHARACTERS ? `${start}…` : start ?? title);

const WORK_TONES = { passed: "running", failed: "asking", conflict: "asking", merged: "waiting" };

/** Null if there is no worktree, or nothing has changed in it. */
export function work({ work: found }) {
  if (!found || found.status === "none") return null;
  // Binary and empty files have no lines to count.
  const size = found.added || found.removed ? `+${found.added} −${found.removed}` : count(found.files, "file");
  return { tone: WORK_TONES[found.status] ?? "idle", label: found.status, size: found.files ? size : "" };
}

export function ago(at) {
  const minutes = Math.floor((Date.now() - Date.parse(at)) / 60_000);
  if (minutes < 1) return "now";
  if (minutes < 60) return `${minutes} min`;
  if (minutes < 24 * 60) return `${Math.floor(minutes / 60)} h`;
  return new Date(at).toLocaleDateString(undefined, { month: "short", day: "numeric" });
}

export function clock(at) {
  const date = new Date(at);
  const day = date.toDateString() === new Date().toDateString() ? {} : { month: "short", day: "numeric" };
  return date.toLocaleString(undefined, { ...day, hour: "numeric", minute: "2-digit" });
}

export function duration(seconds) {
  if (seconds < 9.95) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
}

export function between(start, end) {
  const seconds = (Date.parse(end) - Date.parse(start)) / 1000;
  return seconds >= 0.1 && duration(seconds);
}

const CAUSES = { retry: "Retry", resume: "Resumed", fallback: "Fallback", merge: "Merge", fix: "Fix" };

/** What a turn is for, if its prompt is not shown as the person's. */
export function ours({ purpose, cause, retry }) {
  return purpose && `${CAUSES[cause] ?? "Follow-up"}${retry ? ` ${retry.attempt}` : ""}: ${purpose}`;
}

export function topic(turn) {
  return turn && (ours(turn) ?? (turn.prompt_truncated ? `${turn.prompt}…` : turn.prompt));
}

// As Python rounds for `ls`: from the number's exact digits, and a tie to the even one.
const [CENTS, SMALL_CHANGE] = [2, 4].map((digits) =>
  new Intl.NumberFormat("en", { minimumFractionDigits: digits, maximumFractionDigits: digits, roundingMode: "halfEven", useGrouping: false }));

export function cost({ cost: amount, currency }) {
  if (amount === null) return null;
  const figure = (amount > 0 && amount < 0.01 ? SMALL_CHANGE : CENTS).format(amount.toFixed(100));
  return currency === "USD" ? `$${figure}` : `${figure} ${currency ?? ""}`.trim();
}

/** One sum for each currency. Empty if no agent has reported a cost. */
export function totalCost(sessions) {
  const usages = sessions.map((session) => session.usage).filter((usage) => usage.cost !== null);
  return Array.from(Map.groupBy(usages, (usage) => usage.currency), ([currency, each]) =>
    cost({ currency, cost: each.reduce((sum, usage) => sum + usage.cost, 0) })).join(" + ");
}

export function planUse(plan) {
  return Object.entries(plan ?? {}).map(([name, { used, resets_at: resetsAt }]) =>
    `${name.replaceAll("_", " ")}: ${+used.toFixed(1)}% used${resetsAt ? ` until ${clock(resetsAt)}` : ""}`).join(" · ");
}

export function tokens({ input_tokens: read, output_tokens: written }) {
  const parts = [read !== null && `${read.toLocaleString()} in`, written !== null && `${written.toLocaleString()} out`];
  return parts.filter(Boolean).join(", ");
}

export const onMachine = ({ machine }) => (machine ? ` on ${machine}` : "");
export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;
export const folderName = (path) => path.split("/").findLast(Boolean) ?? "/";
export const relative = (path, cwd) => (path.startsWith(`${cwd}/`) ? path.slice(cwd.length + 1) : path);

/** A command must read as it will run: spell out what is invisible or reorders the text. */
export function visible(text) {
  return text.replace(/(?![\n\t])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (character) => `\\u{${character.codePointAt(0).toString(16)}}`);
}
