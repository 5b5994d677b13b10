// Makes a session and gives it its first prompt. However often that is tried, there is one of each.

import { daemon } from "./daemon.js";
import { randomHex } from "./draft.js";
import { tabStore } from "./storage.js";

const KEY = "launch";

/** Return the session. If the prompt is refused, no session is left, and the draft is untouched. */
export async function launch(settings, draft, check) {
  const session = await create(settings, draft);
  daemon.remember(session);
  try {
    if (draft.text.trim()) await draft.send(session.id, check);
  } catch (error) {
    // If it cannot be removed, the next try finds it by its name.
    if (error.code !== "lost" && !session.last_turn) await daemon.ask("session.remove", { session_id: session.id }).catch(() => {});
    throw error;
  }
  tabStore.remove(KEY);
  return session;
}

/** The name is chosen here and kept, so a repeat after a lost answer finds what the first try made. */
async function create(settings, draft) {
  const earlier = JSON.parse(tabStore.get(KEY));
  // Once that session has had its prompt, another prompt asks for another session.
  const isRepeat = JSON.stringify(earlier?.settings) === JSON.stringify(settings) &&
    (draft.unanswered || !daemon.find(earlier.name)?.last_turn);
  const name = isRepeat ? earlier.name : settings.name || freeName(settings.agent);
  if (!daemon.find(name)) tabStore.set(KEY, JSON.stringify({ settings, name }));
  try {
    return await daemon.ask("session.create", { ...settings, name });
  } catch (error) {
    if (error.code === "lost") throw error;
    const made = isRepeat && (await daemon.ask("session.list")).sessions.find((session) => session.name === name);
    if (made) return made;
    tabStore.remove(KEY);
    throw error;
  }
}

function freeName(agent) {
  const name = `${agent.replace(/\W+/g, "-").replace(/^-|-$/g, "").slice(0, 16) || "agent"}-${randomHex(2)}`;
  return daemon.find(name) ? freeName(agent) : name;
}
