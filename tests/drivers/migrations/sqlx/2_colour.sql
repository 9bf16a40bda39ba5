ALTER TABLE widgets ADD colour text;
INSERT INTO widgets (colour) VALUES ('red');
