"""Tests in an emulated Debian machine. pytest runs this folder only when it is named. See docs/testing.md."""
