"""`torch.ops.apex.*`: a file per family, holding its schemas, checks, fakes and derivatives."""
