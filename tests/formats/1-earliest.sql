BEGIN TRANSACTION;
CREATE TABLE events (
    place INTEGER PRIMARY KEY,  -- session and seq in one, which spares every insert an index
    turn INTEGER,
    type TEXT NOT NULL,
    body BLOB NOT NULL,
    session INTEGER AS (place >> 40),
    seq INTEGER AS (place & 1099511627775)
);
INSERT INTO "events" VALUES(1099511627777,1,'turn.queued',CAST('{"seq":1,"type":"turn.queued","session_id":"s_9e1e79fc949c","turn_id":"t_7cabf01858816f73","at":"2026-12-25T22:00:32.010718Z","prompt":"/say Hello\n/ask make\n/update {\"sessionUpdate\":\"usage_update\",\"used\":5,\"size\":100,\"cost\":{\"amount\":0.25,\"currency\":\"USD\"}}","attachments":["file:///srv/example/notes.txt"]}' AS BLOB));
INSERT INTO "events" VALUES(1099511627778,1,'agent.started',CAST('{"seq":2,"type":"agent.started","session_id":"s_9e1e79fc949c","turn_id":"t_7cabf01858816f73","at":"2026-12-25T22:00:32.053509Z","execution_id":"x_a09ef823b7fb","pid":20,"resumed":false,"environment":"daemon"}' AS BLOB));
INSERT INTO "events" VALUES(1099511627779,1,'turn.started',CAST('{"seq":3,"type":"turn.started","session_id":"s_9e1e79fc949c","turn_id":"t_7cabf01858816f73","at":"2026-12-25T22:00:32.054105Z"}' AS BLOB));
INSERT INTO "events" VALUES(1099511627780,1,'message.chunk',CAST('{"seq":4,"type":"message.chunk","session_id":"s_9e1e79fc949c","turn_id":"t_7cabf01858816f73","at":"2026-12-25T22:00:32.057809Z","text":"Hello"}' AS BLOB));
INSERT INTO "events" VALUES(1099511627781,1,'tool.updated',CAST('{"seq":5,"type":"tool.updated","session_id":"s_9e1e79fc949c","turn_id":"t_7cabf01858816f73","at":"2026-12-25T22:00:32.057809Z","tool_call_id":"call-20-0","title":"make","status":"pending","payload":{"kind":"shell","truncated":false,"command":"make","output":"","exit_status":null}}' AS BLOB));
INSERT INTO "events" VALUES(1099511627782,1,'permission.requested',CAST('{"seq":6,"type":"permission.requested","session_id":"s_9e1e79fc949c","turn_id":"t_7cabf01858816f73","at":"2026-12-25T22:00:32.062351Z","permission_id":"p_f1e25333","title":"make","options":[{"option_id":"always","name":"Always allow","kind":"allow_always"},{"option_id":"allow","name":"Allow","kind":"allow_once"},{"option_id":"reject","name":"Reject","kind":"reject_once"}],"payload":{"kind":"shell","truncated":false,"command":"make","output":"","exit_status":null},"tool_call_id":"call-20-0","paths":[]}' AS BLOB));
INSERT INTO "events" VALUES(1099511627783,1,'permission.resolved',CAST('{"seq":7,"type":"permission.resolved","session_id":"s_9e1e79fc949c","turn_id":"t_7cabf01858816f73","at":"2026-12-25T22:00:32.062551Z","permission_id":"p_f1e25333","option_id":"allow","by":"policy"}' AS BLOB));
INSERT INTO "events" VALUES(1099511627784,1,'tool.updated',CAST('{"seq":8,"type":"tool.updated","session_id":"s_9e1e79fc949c","turn_id":"t_7cabf01858816f73","at":"2026-12-25T22:00:32.064380Z","tool_call_id":"call-20-0","title":"make","status":"completed"}' AS BLOB));
INSERT INTO "events" VALUES(1099511627785,1,'message.chunk',CAST('{"seq":9,"type":"message.chunk","session_id":"s_9e1e79fc949c","turn_id":"t_7cabf01858816f73","at":"2026-12-25T22:00:32.064380Z","text":"permission: allow\n"}' AS BLOB));
INSERT INTO "events" VALUES(1099511627786,1,'usage.updated',CAST('{"seq":10,"type":"usage.updated","session_id":"s_9e1e79fc949c","turn_id":"t_7cabf01858816f73","at":"2026-12-25T22:00:32.067032Z","input_tokens":null,"output_tokens":null,"cost":0.25,"currency":"USD","context_used":5,"context_size":100}' AS BLOB));
INSERT INTO "events" VALUES(1099511627787,1,'turn.ended',CAST('{"seq":11,"type":"turn.ended","session_id":"s_9e1e79fc949c","turn_id":"t_7cabf01858816f73","at":"2026-12-25T22:00:32.067356Z","outcome":"completed","reason":"end_turn","error":null}' AS BLOB));
INSERT INTO "events" VALUES(1099511627788,2,'turn.queued',CAST('{"seq":12,"type":"turn.queued","session_id":"s_9e1e79fc949c","turn_id":"t_39763dcdd997415e","at":"2026-12-25T22:00:32.068099Z","prompt":"/error -32000 Authentication required","attachments":[]}' AS BLOB));
INSERT INTO "events" VALUES(1099511627789,2,'turn.started',CAST('{"seq":13,"type":"turn.started","session_id":"s_9e1e79fc949c","turn_id":"t_39763dcdd997415e","at":"2026-12-25T22:00:32.068447Z"}' AS BLOB));
INSERT INTO "events" VALUES(1099511627790,2,'agent.failed',CAST('{"seq":14,"type":"agent.failed","session_id":"s_9e1e79fc949c","turn_id":"t_39763dcdd997415e","at":"2026-12-25T22:00:32.071351Z","execution_id":"x_a09ef823b7fb","error":{"code":"auth_required","message":"Authentication required (error -32000)","confidence":"high","rule":"acp.auth_required","retryable":false,"hint":"Log in with the agent''s own command. Then: kandev-trio resume kept"}}' AS BLOB));
INSERT INTO "events" VALUES(1099511627791,2,'turn.ended',CAST('{"seq":15,"type":"turn.ended","session_id":"s_9e1e79fc949c","turn_id":"t_39763dcdd997415e","at":"2026-12-25T22:00:32.071398Z","outcome":"failed","reason":"auth_required","error":{"code":"auth_required","message":"Authentication required (error -32000)","confidence":"high","rule":"acp.auth_required","retryable":false,"hint":"Log in with the agent''s own command. Then: kandev-trio resume kept"}}' AS BLOB));
INSERT INTO "events" VALUES(1099511627792,3,'turn.queued',CAST('{"seq":16,"type":"turn.queued","session_id":"s_9e1e79fc949c","turn_id":"t_b70dd2b8d7c51ab6","at":"2026-12-25T22:00:32.072129Z","prompt":"/say working\n/hang","attachments":[]}' AS BLOB));
INSERT INTO "events" VALUES(1099511627793,4,'turn.queued',CAST('{"seq":17,"type":"turn.queued","session_id":"s_9e1e79fc949c","turn_id":"t_322e8f7d22a3374e","at":"2026-12-25T22:00:32.072506Z","prompt":"never sent","attachments":[]}' AS BLOB));
INSERT INTO "events" VALUES(1099511627794,NULL,'agent.stopped',CAST('{"seq":18,"type":"agent.stopped","session_id":"s_9e1e79fc949c","turn_id":null,"at":"2026-12-25T22:00:32.077992Z","execution_id":"x_a09ef823b7fb","reason":"auth_required"}' AS BLOB));
INSERT INTO "events" VALUES(1099511627795,3,'agent.started',CAST('{"seq":19,"type":"agent.started","session_id":"s_9e1e79fc949c","turn_id":"t_b70dd2b8d7c51ab6","at":"2026-12-25T22:00:32.119837Z","execution_id":"x_b2d615dfa398","pid":22,"resumed":true,"environment":"daemon"}' AS BLOB));
INSERT INTO "events" VALUES(1099511627796,3,'turn.started',CAST('{"seq":20,"type":"turn.started","session_id":"s_9e1e79fc949c","turn_id":"t_b70dd2b8d7c51ab6","at":"2026-12-25T22:00:32.120226Z"}' AS BLOB));
INSERT INTO "events" VALUES(1099511627797,3,'message.chunk',CAST('{"seq":21,"type":"message.chunk","session_id":"s_9e1e79fc949c","turn_id":"t_b70dd2b8d7c51ab6","at":"2026-12-25T22:00:32.123812Z","text":"working"}' AS BLOB));
INSERT INTO "events" VALUES(1099511627798,3,'turn.ended',CAST('{"seq":22,"type":"turn.ended","session_id":"s_9e1e79fc949c","turn_id":"t_b70dd2b8d7c51ab6","at":"2026-12-25T22:00:32.126657Z","outcome":"stopped","reason":"backend_shutdown","error":null}' AS BLOB));
INSERT INTO "events" VALUES(1099511627799,4,'turn.ended',CAST('{"seq":23,"type":"turn.ended","session_id":"s_9e1e79fc949c","turn_id":"t_322e8f7d22a3374e","at":"2026-12-25T22:00:32.127130Z","outcome":"stopped","reason":"backend_shutdown","error":null}' AS BLOB));
INSERT INTO "events" VALUES(1099511627800,NULL,'agent.stopped',CAST('{"seq":24,"type":"agent.stopped","session_id":"s_9e1e79fc949c","turn_id":null,"at":"2026-12-25T22:00:32.131556Z","execution_id":"x_b2d615dfa398","reason":"backend_shutdown"}' AS BLOB));
CREATE TABLE prompts (turn INTEGER PRIMARY KEY, record BLOB NOT NULL);
INSERT INTO "prompts" VALUES(1,CAST('{"text":"/say Hello\n/ask make\n/update {\"sessionUpdate\":\"usage_update\",\"used\":5,\"size\":100,\"cost\":{\"amount\":0.25,\"currency\":\"USD\"}}","attachments":[{"uri":"file:///srv/example/notes.txt","media_type":"text/plain","data":"a note\n"}],"timeout":60.0,"continues":null,"crashes":0}' AS BLOB));
INSERT INTO "prompts" VALUES(2,CAST('{"text":"/error -32000 Authentication required","attachments":[],"timeout":null,"continues":null,"crashes":0}' AS BLOB));
INSERT INTO "prompts" VALUES(3,CAST('{"text":"/say working\n/hang","attachments":[],"timeout":null,"continues":null,"crashes":0}' AS BLOB));
INSERT INTO "prompts" VALUES(4,CAST('{"text":"never sent","attachments":[],"timeout":null,"continues":null,"crashes":0}' AS BLOB));
CREATE TABLE sessions (
    key INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL UNIQUE,
    execution_id TEXT,  -- set from agent.started to agent.stopped
    record BLOB NOT NULL
);
INSERT INTO "sessions" VALUES(1,'s_9e1e79fc949c','kept',NULL,CAST('{"id":"s_9e1e79fc949c","name":"kept","agent":"demo","cwd":"/srv/example/home/worktrees/kept","created_at":"2026-12-25T22:00:31.978782Z","updated_at":"2026-12-25T22:00:32.131556Z","permissions":"allow","command":null,"model":"large","mode":null,"mcp_servers":{"tool":{"type":"stdio","command":"tool","args":["--stdio"],"env":{},"url":null,"headers":{}}},"worktree":{"path":"/srv/example/home/worktrees/kept","branch":"kandev-trio/kept","repository":"/srv/example/repo","origin":"/srv/example/repo","base":"7ceb8964e982badb77384355ee2021a181be22f1"},"title":null,"missed_permissions":0,"cancelled_run":0,"conversation_id":"scripted-1ce42e8e9612","execution_id":null,"execution_seq":19,"usage":{"input_tokens":null,"output_tokens":null,"cost":0.25,"currency":"USD"},"cost_counter":0.25}' AS BLOB));
CREATE TABLE turns (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    session INTEGER NOT NULL,
    run INTEGER NOT NULL,
    outcome TEXT,
    record BLOB NOT NULL
);
INSERT INTO "turns" VALUES(1,'t_7cabf01858816f73',1,1,'completed',CAST('{"number":1,"run":1,"info":{"id":"t_7cabf01858816f73","session_id":"s_9e1e79fc949c","prompt":"/say Hello\n/ask make\n/update {\"sessionUpdate\":\"usage_update\",\"used\":5,\"size\":100,\"cost\":{\"amount\":0.25,\"currency\":\"USD\"}}","first_seq":1,"queued_at":"2026-12-25T22:00:32.009579Z","continuation":false,"started_at":"2026-12-25T22:00:32.054105Z","ended_at":"2026-12-25T22:00:32.067356Z","outcome":"completed","reason":"end_turn","error":null,"usage":{"input_tokens":null,"output_tokens":null,"cost":0.25,"currency":"USD"},"permissions_allowed":1,"permissions_denied":0,"permissions_timed_out":0},"cancel":null}' AS BLOB));
INSERT INTO "turns" VALUES(2,'t_39763dcdd997415e',1,2,'failed',CAST('{"number":2,"run":2,"info":{"id":"t_39763dcdd997415e","session_id":"s_9e1e79fc949c","prompt":"/error -32000 Authentication required","first_seq":12,"queued_at":"2026-12-25T22:00:32.068054Z","continuation":false,"started_at":"2026-12-25T22:00:32.068447Z","ended_at":"2026-12-25T22:00:32.071398Z","outcome":"failed","reason":"auth_required","error":{"code":"auth_required","message":"Authentication required (error -32000)","confidence":"high","rule":"acp.auth_required","retryable":false,"hint":"Log in with the agent''s own command. Then: kandev-trio resume kept"},"usage":{"input_tokens":null,"output_tokens":null,"cost":null,"currency":null},"permissions_allowed":0,"permissions_denied":0,"permissions_timed_out":0},"cancel":null}' AS BLOB));
INSERT INTO "turns" VALUES(3,'t_b70dd2b8d7c51ab6',1,3,'stopped',CAST('{"number":3,"run":3,"info":{"id":"t_b70dd2b8d7c51ab6","session_id":"s_9e1e79fc949c","prompt":"/say working\n/hang","first_seq":16,"queued_at":"2026-12-25T22:00:32.072089Z","continuation":false,"started_at":"2026-12-25T22:00:32.120226Z","ended_at":"2026-12-25T22:00:32.126657Z","outcome":"stopped","reason":"backend_shutdown","error":null,"usage":{"input_tokens":null,"output_tokens":null,"cost":null,"currency":null},"permissions_allowed":0,"permissions_denied":0,"permissions_timed_out":0},"cancel":null}' AS BLOB));
INSERT INTO "turns" VALUES(4,'t_322e8f7d22a3374e',1,3,'stopped',CAST('{"number":4,"run":3,"info":{"id":"t_322e8f7d22a3374e","session_id":"s_9e1e79fc949c","prompt":"never sent","first_seq":17,"queued_at":"2026-12-25T22:00:32.072474Z","continuation":false,"started_at":null,"ended_at":"2026-12-25T22:00:32.127130Z","outcome":"stopped","reason":"backend_shutdown","error":null,"usage":{"input_tokens":null,"output_tokens":null,"cost":null,"currency":null},"permissions_allowed":0,"permissions_denied":0,"permissions_timed_out":0},"cancel":null}' AS BLOB));
CREATE INDEX sessions_with_agent ON sessions (key) WHERE execution_id IS NOT NULL;
CREATE INDEX turns_of_session ON turns (session, number);
CREATE INDEX open_turns ON turns (session) WHERE outcome IS NULL;
CREATE INDEX broken_turns ON turns (session, run) WHERE outcome IN ('failed', 'stopped');
COMMIT;
PRAGMA application_id = 1265525844;
PRAGMA user_version = 1;
