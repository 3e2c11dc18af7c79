"""The interpreter's time goes by the number of tiles, so Inductor's kernels get large ones."""

import dataclasses


def use_large_tiles(choices):
    """FlexAttention's are as small as 16 x 16 in fp32."""

    def enlarged(method):
        def configs(*args, **kwargs):
            first = method(*args, **kwargs)[0]
            return [dataclasses.replace(first, **{name: 128 for name in vars(first) if name.startswith("block_")})]

        return configs

    for name in ("get_flex_attention_fwd_configs", "get_flex_attention_bwd_configs"):
        setattr(choices.InductorChoices, name, enlarged(getattr(choices.InductorChoices, name)))


def use_large_blocks(heuristics):
    """A reduction's first choice is one row for each program."""
    run = heuristics.CachingAutotuner.run

    def run_enlarged(self, *args, **kwargs):
        sizes = self.configs[0].kwargs
        if "XBLOCK" in sizes and sizes.keys() <= {"XBLOCK", "R0_BLOCK"}:
            sizes["XBLOCK"] = max(sizes["XBLOCK"], 128 if "r0_" in self.size_hints else 4096)
        return run(self, *args, **kwargs)

    heuristics.CachingAutotuner.run = run_enlarged
