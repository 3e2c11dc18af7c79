BEGIN TRANSACTION;
CREATE TABLE rollout_calls (
	id VARCHAR(64) NOT NULL, 
	made_at DOUBLE, 
	content TEXT, 
	episode BIGINT, 
	turn INTEGER, 
	PRIMARY KEY (id)
);
INSERT INTO "rollout_calls" VALUES('task0',1.79886654915434241299e+09,'{"token_ids":[3,4],"logprobs":[-0.1,-2.5],"finish_reason":"stop","version":7,"engine":0,"resumed":[[1,8]],"prompt_ids":[1,2],"text":"text"}',1,0);
INSERT INTO "rollout_calls" VALUES('task1',1.79886654915439200396e+09,'{"token_ids":[3,4],"logprobs":[-0.1,-2.5],"finish_reason":"stop","version":7,"engine":0,"resumed":[[1,8]],"prompt_ids":[1,2],"text":"text"}',2,0);
CREATE TABLE rollout_episodes (
	id BIGINT NOT NULL, 
	task TEXT, 
	run TEXT, 
	reward DOUBLE, 
	group_id BIGINT, 
	taken_at DOUBLE, 
	PRIMARY KEY (id)
);
INSERT INTO "rollout_episodes" VALUES(1,'"task"','"0"',0.0,1,NULL);
INSERT INTO "rollout_episodes" VALUES(2,'"task"','"1"',1.0,1,NULL);
CREATE TABLE rollout_facts (
	name VARCHAR(32) NOT NULL, 
	value TEXT, 
	PRIMARY KEY (name)
);
INSERT INTO "rollout_facts" VALUES('format','1');
INSERT INTO "rollout_facts" VALUES('id','e8cd693dc7e17aae');
INSERT INTO "rollout_facts" VALUES('vocabulary','words');
INSERT INTO "rollout_facts" VALUES('owner','58f11a0cca4fdddf');
INSERT INTO "rollout_facts" VALUES('calls','2');
INSERT INTO "rollout_facts" VALUES('episodes','2');
INSERT INTO "rollout_facts" VALUES('groups','1');
CREATE INDEX ix_rollout_calls_made_at ON rollout_calls (made_at);
CREATE INDEX ix_rollout_calls_episode ON rollout_calls (episode);
CREATE INDEX ix_rollout_episodes_group_id ON rollout_episodes (group_id);
CREATE INDEX ix_rollout_episodes_taken_at ON rollout_episodes (taken_at);
COMMIT;
