BEGIN TRANSACTION;
CREATE TABLE rollout_calls (
	id VARCHAR(64) NOT NULL, 
	made_at DOUBLE, 
	content TEXT, 
	episode BIGINT, 
	turn INTEGER, 
	PRIMARY KEY (id)
);
INSERT INTO "rollout_calls" VALUES('chatcmpl-949ac3a451f68f1ed1bfbdae4628e513',1.79890684022482967379e+09,'{"token_ids":[45,24,4,10,17,30,47,36],"logprobs":[-3.861502170562744,-3.65179443359375,-3.760774612426758,-3.9290454387664795,-4.130427360534668,-3.9633445739746094,-3.6915900707244873,-3.9856395721435547],"finish_reason":"length","version":0,"engine":0,"resumed":[],"prompt_ids":[0,3,7,8,1,4],"text":"w39 w18 <assistant> w4 w11 w24 w41 w30"}',1,0);
INSERT INTO "rollout_calls" VALUES('chatcmpl-37ebdc23f8247db42f1c42246b6e90b9',1.79890684022500085825e+09,'{"token_ids":[3,20,36,25,48,22,25,46],"logprobs":[-3.690984010696411,-4.885149955749512,-4.0950117111206055,-5.023009300231934,-4.7632927894592285,-3.800168752670288,-4.037850856781006,-4.050885200500488],"finish_reason":"length","version":0,"engine":0,"resumed":[],"prompt_ids":[0,3,7,8,1,4],"text":"<user> w14 w30 w19 w42 w16 w19 w40"}',2,0);
INSERT INTO "rollout_calls" VALUES('chatcmpl-dc21a0025b372a055c82dae639db2866',1.79890684035189986223e+09,'{"token_ids":[0,53,29,14,59,50,61,9],"logprobs":[-4.869034290313721,-3.921658754348755,-3.635396718978882,-4.300807952880859,-3.5940752029418945,-4.775561809539795,-3.917365074157715,-4.502248764038086],"finish_reason":"length","version":0,"engine":0,"resumed":[],"prompt_ids":[0,3,7,8,1,4],"text":"w47 w23 w8 w53 w44 w55 w3"}',3,0);
INSERT INTO "rollout_calls" VALUES('chatcmpl-d411c71c70065059b3be4b66c6526891',1.79890684041038823124e+09,'{"token_ids":[2,31,62,18,14,43,6,45],"logprobs":[-3.991882085800171,-3.874300956726074,-3.9154787063598633,-3.9429242610931396,-2.926632881164551,-3.752634286880493,-3.165440559387207,-4.62823486328125],"finish_reason":"length","version":0,"engine":0,"resumed":[],"prompt_ids":[0,3,7,8,1,4],"text":"<unk> w25 w56 w12 w8 w37 w0 w39"}',4,0);
INSERT INTO "rollout_calls" VALUES('chatcmpl-bcbd219ec106737f7ab2f4ef508ddff7',1.79890684053111243249e+09,'{"token_ids":[34,22,55,27,8,7,10,45],"logprobs":[-4.197762489318848,-4.576063632965088,-3.9092187881469727,-4.724767208099365,-4.571191787719727,-3.501246690750122,-4.298249244689941,-4.175689220428467],"finish_reason":"length","version":0,"engine":0,"resumed":[],"prompt_ids":[0,3,7,8,1,4],"text":"w28 w16 w49 w21 w2 w1 w4 w39"}',5,0);
INSERT INTO "rollout_calls" VALUES('chatcmpl-b20123525ba0cc91b74ba35801ff3e9b',1.79890684053117728231e+09,'{"token_ids":[30,46,1],"logprobs":[-3.365525960922241,-4.532649993896484,-4.348236083984375],"finish_reason":"stop","version":0,"engine":0,"resumed":[],"prompt_ids":[0,3,7,8,1,4],"text":"w24 w40"}',6,0);
CREATE TABLE rollout_episodes (
	id BIGINT NOT NULL, 
	task TEXT, 
	run TEXT, 
	reward DOUBLE, 
	group_id BIGINT, 
	taken_at DOUBLE, 
	PRIMARY KEY (id)
);
INSERT INTO "rollout_episodes" VALUES(1,'"a"','"0"',0.0,1,1.79890684058327651024e+09);
INSERT INTO "rollout_episodes" VALUES(2,'"a"','"1"',1.0,1,1.79890684058327651024e+09);
INSERT INTO "rollout_episodes" VALUES(3,'"b"','"0"',0.0,2,NULL);
INSERT INTO "rollout_episodes" VALUES(4,'"b"','"1"',1.0,2,NULL);
INSERT INTO "rollout_episodes" VALUES(5,'"c"','"0"',0.0,3,NULL);
INSERT INTO "rollout_episodes" VALUES(6,'"c"','"1"',1.0,3,NULL);
CREATE TABLE rollout_facts (
	name VARCHAR(32) NOT NULL, 
	value TEXT, 
	PRIMARY KEY (name)
);
INSERT INTO "rollout_facts" VALUES('format','1');
INSERT INTO "rollout_facts" VALUES('id','2156a5607a1ac699');
INSERT INTO "rollout_facts" VALUES('vocabulary','c99ac04b9607ba5d125645f17ed547de');
INSERT INTO "rollout_facts" VALUES('owner','1fece1a4ba3acaea');
INSERT INTO "rollout_facts" VALUES('calls','6');
INSERT INTO "rollout_facts" VALUES('episodes','6');
INSERT INTO "rollout_facts" VALUES('groups','3');
CREATE INDEX ix_rollout_calls_episode ON rollout_calls (episode);
CREATE INDEX ix_rollout_calls_made_at ON rollout_calls (made_at);
CREATE INDEX ix_rollout_episodes_group_id ON rollout_episodes (group_id);
CREATE INDEX ix_rollout_episodes_taken_at ON rollout_episodes (taken_at);
COMMIT;
