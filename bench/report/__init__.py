"""The tables and plots of docs/performance.md and docs/results.md, made from the stored rows."""
