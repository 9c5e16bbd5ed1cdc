"""Single measurements that the docs quote. Run each as `python -m podserve.bench.measure.NAME`."""
