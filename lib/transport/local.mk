library_sources +=
