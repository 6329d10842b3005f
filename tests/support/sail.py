"""sail.py SCRIPT ARGUMENT...: runs the script's text with `spark` and `arguments`, on a Sail server on loopback."""

import sys

if __name__ == "__main__":
    from pysail.spark import SparkConnectServer
    from pyspark.sql import SparkSession

    server = SparkConnectServer(ip="127.0.0.1", port=0)
    server.start()
    spark = SparkSession.builder.remote("sc://{}:{}".format(*server.listening_address)).getOrCreate()
    try:
        spark.conf.set("spark.sql.session.timeZone", "UTC")
        exec(sys.argv[1], {"spark": spark, "arguments": sys.argv[2:]})
    finally:
        spark.stop()
        server.stop()
