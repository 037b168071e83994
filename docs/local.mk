## Every page is installed.
dist_doc_DATA += docs/contributing.md
dist_doc_DATA += docs/concepts.md
dist_doc_DATA += docs/installing.md
dist_doc_DATA += docs/architecture.md
dist_doc_DATA += docs/precision.md
dist_doc_DATA += docs/step.md
dist_doc_DATA += docs/optimizers.md
dist_doc_DATA += docs/checkpoints.md
dist_doc_DATA += docs/exchange.md
dist_doc_DATA += docs/api.md
dist_doc_DATA += docs/embedding.md
dist_doc_DATA += docs/networks.md
dist_doc_DATA += docs/python.md
dist_doc_DATA += docs/pytorch.md
dist_doc_DATA += docs/libtorch.md
dist_doc_DATA += docs/migrating.md
dist_doc_DATA += docs/training.md
dist_doc_DATA += docs/launching.md
dist_doc_DATA += docs/settings.md
dist_doc_DATA += docs/troubleshooting.md
dist_doc_DATA += docs/performance.md
tutorialsdir = $(docdir)/tutorials
dist_tutorials_DATA = \
  docs/tutorials/cuda.md \
  docs/tutorials/fortran.md \
  docs/tutorials/pytorch.md \
  docs/tutorials/site.md
performancedir = $(docdir)/performance
dist_performance_DATA = \
  docs/performance/machine.json \
  docs/performance/results.json \
  docs/performance/speedups.svg
performance_h200dir = $(performancedir)/h200
dist_performance_h200_DATA = \
  docs/performance/h200/machine.json \
  docs/performance/h200/results.json \
  docs/performance/h200/sizes.svg
