include tests/support/local.mk
