BEGIN TRANSACTION;
CREATE TABLE events (
    session INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    turn INTEGER,
    type TEXT NOT NULL,
    body BLOB NOT NULL,
    UNIQUE (session, seq)
);
INSERT INTO "events" VALUES(1,1,1,'turn.queued',CAST('{"seq":1,"type":"turn.queued","session_id":"s_103c4a4c4352","turn_id":"t_70e1a6f163aafc27","at":"2026-12-25T21:49:34.007068Z","prompt":"/say Hello\n/ask make\n/update {\"sessionUpdate\":\"usage_update\",\"used\":5,\"size\":100,\"cost\":{\"amount\":0.25,\"currency\":\"USD\"}}","attachments":["file:///srv/example/notes.txt"]}' AS BLOB));
INSERT INTO "events" VALUES(1,2,1,'agent.started',CAST('{"seq":2,"type":"agent.started","session_id":"s_103c4a4c4352","turn_id":"t_70e1a6f163aafc27","at":"2026-12-25T21:49:34.116104Z","execution_id":"x_1d77a9f0873f","pid":20,"resumed":false,"environment":"daemon"}' AS BLOB));
INSERT INTO "events" VALUES(1,3,1,'turn.started',CAST('{"seq":3,"type":"turn.started","session_id":"s_103c4a4c4352","turn_id":"t_70e1a6f163aafc27","at":"2026-12-25T21:49:34.116789Z"}' AS BLOB));
INSERT INTO "events" VALUES(1,4,1,'message.chunk',CAST('{"seq":4,"type":"message.chunk","session_id":"s_103c4a4c4352","turn_id":"t_70e1a6f163aafc27","at":"2026-12-25T21:49:34.124484Z","text":"Hello"}' AS BLOB));
INSERT INTO "events" VALUES(1,5,1,'tool.updated',CAST('{"seq":5,"type":"tool.updated","session_id":"s_103c4a4c4352","turn_id":"t_70e1a6f163aafc27","at":"2026-12-25T21:49:34.124484Z","tool_call_id":"call-20-0","title":"make","status":"pending","payload":{"kind":"shell","truncated":false,"command":"make","output":"","exit_status":null}}' AS BLOB));
INSERT INTO "events" VALUES(1,6,1,'permission.requested',CAST('{"seq":6,"type":"permission.requested","session_id":"s_103c4a4c4352","turn_id":"t_70e1a6f163aafc27","at":"2026-12-25T21:49:34.125000Z","permission_id":"p_e51ee5a3","title":"make","options":[{"option_id":"always","name":"Always allow","kind":"allow_always"},{"option_id":"allow","name":"Allow","kind":"allow_once"},{"option_id":"reject","name":"Reject","kind":"reject_once"}],"payload":{"kind":"shell","truncated":false,"command":"make","output":"","exit_status":null},"tool_call_id":"call-20-0","paths":[]}' AS BLOB));
INSERT INTO "events" VALUES(1,7,1,'permission.resolved',CAST('{"seq":7,"type":"permission.resolved","session_id":"s_103c4a4c4352","turn_id":"t_70e1a6f163aafc27","at":"2026-12-25T21:49:34.125171Z","permission_id":"p_e51ee5a3","option_id":"allow","by":"policy"}' AS BLOB));
INSERT INTO "events" VALUES(1,8,1,'tool.updated',CAST('{"seq":8,"type":"tool.updated","session_id":"s_103c4a4c4352","turn_id":"t_70e1a6f163aafc27","at":"2026-12-25T21:49:34.129593Z","tool_call_id":"call-20-0","title":"make","status":"completed"}' AS BLOB));
INSERT INTO "events" VALUES(1,9,1,'message.chunk',CAST('{"seq":9,"type":"message.chunk","session_id":"s_103c4a4c4352","turn_id":"t_70e1a6f163aafc27","at":"2026-12-25T21:49:34.131174Z","text":"permission: allow\n"}' AS BLOB));
INSERT INTO "events" VALUES(1,10,1,'usage.updated',CAST('{"seq":10,"type":"usage.updated","session_id":"s_103c4a4c4352","turn_id":"t_70e1a6f163aafc27","at":"2026-12-25T21:49:34.131545Z","input_tokens":null,"output_tokens":null,"cost":0.25,"currency":"USD","context_used":5,"context_size":100}' AS BLOB));
INSERT INTO "events" VALUES(1,11,1,'turn.ended',CAST('{"seq":11,"type":"turn.ended","session_id":"s_103c4a4c4352","turn_id":"t_70e1a6f163aafc27","at":"2026-12-25T21:49:34.131847Z","outcome":"completed","reason":"end_turn","error":null}' AS BLOB));
INSERT INTO "events" VALUES(1,12,2,'turn.queued',CAST('{"seq":12,"type":"turn.queued","session_id":"s_103c4a4c4352","turn_id":"t_04e62b10c94639ad","at":"2026-12-25T21:49:34.143347Z","prompt":"/error -32000 Authentication required","attachments":[]}' AS BLOB));
INSERT INTO "events" VALUES(1,13,2,'turn.started',CAST('{"seq":13,"type":"turn.started","session_id":"s_103c4a4c4352","turn_id":"t_04e62b10c94639ad","at":"2026-12-25T21:49:34.144035Z"}' AS BLOB));
INSERT INTO "events" VALUES(1,14,2,'agent.failed',CAST('{"seq":14,"type":"agent.failed","session_id":"s_103c4a4c4352","turn_id":"t_04e62b10c94639ad","at":"2026-12-25T21:49:34.149581Z","execution_id":"x_1d77a9f0873f","error":{"code":"auth_required","message":"Authentication required (error -32000)","confidence":"high","rule":"acp.auth_required","retryable":false,"hint":"Log in with the agent''s own command. Then: kandev-trio resume kept"}}' AS BLOB));
INSERT INTO "events" VALUES(1,15,2,'turn.ended',CAST('{"seq":15,"type":"turn.ended","session_id":"s_103c4a4c4352","turn_id":"t_04e62b10c94639ad","at":"2026-12-25T21:49:34.149646Z","outcome":"failed","reason":"auth_required","error":{"code":"auth_required","message":"Authentication required (error -32000)","confidence":"high","rule":"acp.auth_required","retryable":false,"hint":"Log in with the agent''s own command. Then: kandev-trio resume kept"}}' AS BLOB));
INSERT INTO "events" VALUES(1,16,3,'turn.queued',CAST('{"seq":16,"type":"turn.queued","session_id":"s_103c4a4c4352","turn_id":"t_2a59f7283cdc4b9b","at":"2026-12-25T21:49:34.156491Z","prompt":"/say working\n/hang","attachments":[]}' AS BLOB));
INSERT INTO "events" VALUES(1,17,4,'turn.queued',CAST('{"seq":17,"type":"turn.queued","session_id":"s_103c4a4c4352","turn_id":"t_d67ab6603f450718","at":"2026-12-25T21:49:34.167936Z","prompt":"never sent","attachments":[]}' AS BLOB));
INSERT INTO "events" VALUES(1,18,NULL,'agent.stopped',CAST('{"seq":18,"type":"agent.stopped","session_id":"s_103c4a4c4352","turn_id":null,"at":"2026-12-25T21:49:34.179202Z","execution_id":"x_1d77a9f0873f","reason":"auth_required"}' AS BLOB));
INSERT INTO "events" VALUES(1,19,3,'agent.started',CAST('{"seq":19,"type":"agent.started","session_id":"s_103c4a4c4352","turn_id":"t_2a59f7283cdc4b9b","at":"2026-12-25T21:49:34.270103Z","execution_id":"x_0d5d14e621df","pid":22,"resumed":true,"environment":"daemon"}' AS BLOB));
INSERT INTO "events" VALUES(1,20,3,'turn.started',CAST('{"seq":20,"type":"turn.started","session_id":"s_103c4a4c4352","turn_id":"t_2a59f7283cdc4b9b","at":"2026-12-25T21:49:34.270705Z"}' AS BLOB));
INSERT INTO "events" VALUES(1,21,3,'message.chunk',CAST('{"seq":21,"type":"message.chunk","session_id":"s_103c4a4c4352","turn_id":"t_2a59f7283cdc4b9b","at":"2026-12-25T21:49:34.278437Z","text":"working"}' AS BLOB));
INSERT INTO "events" VALUES(1,22,3,'turn.ended',CAST('{"seq":22,"type":"turn.ended","session_id":"s_103c4a4c4352","turn_id":"t_2a59f7283cdc4b9b","at":"2026-12-25T21:49:34.291417Z","outcome":"stopped","reason":"backend_shutdown","error":null}' AS BLOB));
INSERT INTO "events" VALUES(1,23,4,'turn.ended',CAST('{"seq":23,"type":"turn.ended","session_id":"s_103c4a4c4352","turn_id":"t_d67ab6603f450718","at":"2026-12-25T21:49:34.292069Z","outcome":"stopped","reason":"backend_shutdown","error":null}' AS BLOB));
INSERT INTO "events" VALUES(1,24,NULL,'agent.stopped',CAST('{"seq":24,"type":"agent.stopped","session_id":"s_103c4a4c4352","turn_id":null,"at":"2026-12-25T21:49:34.311833Z","execution_id":"x_0d5d14e621df","reason":"backend_shutdown"}' AS BLOB));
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
INSERT INTO "sessions" VALUES(1,'s_103c4a4c4352','kept',NULL,CAST('{"id":"s_103c4a4c4352","name":"kept","agent":"demo","cwd":"/srv/example/home/worktrees/kept","created_at":"2026-12-25T21:49:33.861680Z","updated_at":"2026-12-25T21:49:34.311833Z","permissions":"allow","command":null,"model":"large","mode":null,"mcp_servers":{"tool":{"type":"stdio","command":"tool","args":["--stdio"],"env":{},"url":null,"headers":{}}},"worktree":{"path":"/srv/example/home/worktrees/kept","branch":"kandev-trio/kept","repository":"/srv/example/repo","origin":"/srv/example/repo","base":"cfe71d3c30a0a55b9e9fbcbab6be11a3dff9d422"},"title":null,"missed_permissions":0,"cancelled_run":0,"conversation_id":"scripted-0902fc4d1a19","execution_id":null,"execution_seq":19,"usage":{"input_tokens":null,"output_tokens":null,"cost":0.25,"currency":"USD"},"cost_counter":0.25}' AS BLOB));
CREATE TABLE turns (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    session INTEGER NOT NULL,
    run INTEGER NOT NULL,
    outcome TEXT,
    record BLOB NOT NULL
);
INSERT INTO "turns" VALUES(1,'t_70e1a6f163aafc27',1,1,'completed',CAST('{"number":1,"run":1,"info":{"id":"t_70e1a6f163aafc27","session_id":"s_103c4a4c4352","prompt":"/say Hello\n/ask make\n/update {\"sessionUpdate\":\"usage_update\",\"used\":5,\"size\":100,\"cost\":{\"amount\":0.25,\"currency\":\"USD\"}}","first_seq":1,"queued_at":"2026-12-25T21:49:33.990055Z","continuation":false,"started_at":"2026-12-25T21:49:34.116789Z","ended_at":"2026-12-25T21:49:34.131847Z","outcome":"completed","reason":"end_turn","error":null,"usage":{"input_tokens":null,"output_tokens":null,"cost":0.25,"currency":"USD"},"permissions_allowed":1,"permissions_denied":0,"permissions_timed_out":0},"cancel":null}' AS BLOB));
INSERT INTO "turns" VALUES(2,'t_04e62b10c94639ad',1,2,'failed',CAST('{"number":2,"run":2,"info":{"id":"t_04e62b10c94639ad","session_id":"s_103c4a4c4352","prompt":"/error -32000 Authentication required","first_seq":12,"queued_at":"2026-12-25T21:49:34.143269Z","continuation":false,"started_at":"2026-12-25T21:49:34.144035Z","ended_at":"2026-12-25T21:49:34.149646Z","outcome":"failed","reason":"auth_required","error":{"code":"auth_required","message":"Authentication required (error -32000)","confidence":"high","rule":"acp.auth_required","retryable":false,"hint":"Log in with the agent''s own command. Then: kandev-trio resume kept"},"usage":{"input_tokens":null,"output_tokens":null,"cost":null,"currency":null},"permissions_allowed":0,"permissions_denied":0,"permissions_timed_out":0},"cancel":null}' AS BLOB));
INSERT INTO "turns" VALUES(3,'t_2a59f7283cdc4b9b',1,3,'stopped',CAST('{"number":3,"run":3,"info":{"id":"t_2a59f7283cdc4b9b","session_id":"s_103c4a4c4352","prompt":"/say working\n/hang","first_seq":16,"queued_at":"2026-12-25T21:49:34.156407Z","continuation":false,"started_at":"2026-12-25T21:49:34.270705Z","ended_at":"2026-12-25T21:49:34.291417Z","outcome":"stopped","reason":"backend_shutdown","error":null,"usage":{"input_tokens":null,"output_tokens":null,"cost":null,"currency":null},"permissions_allowed":0,"permissions_denied":0,"permissions_timed_out":0},"cancel":null}' AS BLOB));
INSERT INTO "turns" VALUES(4,'t_d67ab6603f450718',1,3,'stopped',CAST('{"number":4,"run":3,"info":{"id":"t_d67ab6603f450718","session_id":"s_103c4a4c4352","prompt":"never sent","first_seq":17,"queued_at":"2026-12-25T21:49:34.167849Z","continuation":false,"started_at":null,"ended_at":"2026-12-25T21:49:34.292069Z","outcome":"stopped","reason":"backend_shutdown","error":null,"usage":{"input_tokens":null,"output_tokens":null,"cost":null,"currency":null},"permissions_allowed":0,"permissions_denied":0,"permissions_timed_out":0},"cancel":null}' AS BLOB));
CREATE INDEX sessions_with_agent ON sessions (key) WHERE execution_id IS NOT NULL;
CREATE INDEX turns_of_session ON turns (session, number);
CREATE INDEX open_turns ON turns (session) WHERE outcome IS NULL;
CREATE INDEX broken_turns ON turns (session, run) WHERE outcome IN ('failed', 'stopped');
COMMIT;
PRAGMA application_id = 1265525844;
PRAGMA user_version = 1;
