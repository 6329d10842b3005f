import pyarrow as pa

from gateway.kdb.schema_file import parse_schemas
from gateway.kdb.types import SYMBOL_TYPE

SCRIPT = r"""
/ trade:([]wrong:`int$())
trade:([]time:`timespan$(); sym:`g#`symbol$(); price:"f"$(); size:`long$(); note:()) / a comment; with (brackets
quote:([] time:`timestamp$();  / when

  sym:`$();
  bid:0#0n)
/
hidden:([]a:`int$())
\
ref:([sym:`u#`symbol$()] lot:`int$()); bar:flip `time`sym`n!"psj"$\:()
book:update `g#sym from ([]time:`time$();sym:`symbol$();levels:enlist (1;2))
odd:([]time:`time$();til 0)
upd:{[t;x] local:([]a:`int$()); t insert x}
path:"a /b"
\
after:([]a:`int$())
"""


def test_the_tables_of_a_script_are_found_and_nothing_else():
    assert parse_schemas(SCRIPT.replace("\n", "\r\n")) == {
        "trade": pa.schema(
            {
                "time": pa.duration("ns"),
                "sym": SYMBOL_TYPE,
                "price": pa.float64(),
                "size": pa.int64(),
                "note": pa.null(),
            }
        ),
        "quote": pa.schema({"time": pa.timestamp("ns"), "sym": SYMBOL_TYPE, "bid": pa.null()}),
        "ref": pa.schema({"sym": SYMBOL_TYPE, "lot": pa.int32()}),
        "bar": pa.schema({"time": pa.timestamp("ns"), "sym": SYMBOL_TYPE, "n": pa.int64()}),
        "book": pa.schema({"time": pa.duration("ns"), "sym": SYMBOL_TYPE, "levels": pa.null()}),
    }
