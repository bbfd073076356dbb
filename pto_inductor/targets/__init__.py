"""What runs a verified kernel: `sim`, `cpu` and `npu`. Each is imported when it is first used."""
