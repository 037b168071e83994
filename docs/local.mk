## Every page is installed.
dist_doc_DATA += docs/contributing.md
dist_doc_DATA += docs/installing.md
