python_tests += tests/bench/test_bench.py
