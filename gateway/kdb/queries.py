"""All the q that the daemon sends to a tickerplant. Table names travel as values, never inside this text."""

# TorQ's segmented tickerplants say `segmented or `chained.
KIND = "@[value;`tptype;`standard]"

# Each is called with a symbol vector of tables; an empty one means all. Subscribing and reading the log's position
# are one call, so that no update falls between them. Indexing .u gives nulls where a chained tickerplant has no log.
SUBSCRIBE = "{enlist[$[count x;.u.sub[;`] each x;.u.sub[`;`]]],.u `i`L`d}"
SUBSCRIBE_SEGMENTED = "{subdetails[$[count x;x;tablelist[]];`]}"

PING = "1b"

# A log's path can be relative to the tickerplant's working directory.
DIRECTORY = '@[system;"cd";""]'
