## Every page is installed.
dist_doc_DATA += docs/contributing.md
dist_doc_DATA += docs/installing.md
dist_doc_DATA += docs/architecture.md
dist_doc_DATA += docs/precision.md
dist_doc_DATA += docs/step.md
dist_doc_DATA += docs/checkpoints.md
dist_doc_DATA += docs/api.md
dist_doc_DATA += docs/embedding.md
dist_doc_DATA += docs/libtorch.md
dist_doc_DATA += docs/migrating.md
dist_doc_DATA += docs/training.md
dist_doc_DATA += docs/launching.md
dist_doc_DATA += docs/settings.md
dist_doc_DATA += docs/troubleshooting.md
