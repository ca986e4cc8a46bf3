"""The vector unit: element-wise arithmetic, reductions and scans."""
