"""Results of real GPUs: one for each pair of GPU and operand format.

They were measured by F. A. Khattak and M. Mikaitis for "Accurate Models of NVIDIA Tensor Cores"
(doi 10.1145/3830409), and are from north-numerical-computing/MATLAB-tensor-core, which is
copyright (c) 2025 Faizan A. Khattak and Mantas Mikaitis, under the BSD 2-Clause License. Each was
picked for being one that neighbouring accumulators get wrong.

An entry has the bits of a, b, c and d, where d = c + a . b.
"""

RESULTS = {
    ("V100", "float16"): (
        "38bf3db23e7dae13",
        "3d90af5cbaccbadb",
        "3f0a457b",
        "bdc35de8",
    ),
    ("A100", "bfloat16"): (
        "3ed0bef0bf8d3fa43ea63ee9bcd13fd8",
        "bf363f19be94bf894011be653e873ee0",
        "3e871edf",
        "3bd07980",
    ),
    ("A100", "float16"): (
        "b41dbe2cb42c25fb3c67b42c39fd2dcc",
        "adf3bd873269b9d8b975ae0bbc572c5a",
        "3f5158c1",
        "3fafaab3",
    ),
    ("A100", "tf32"): (
        "bf3a60003ee98000bfe92000bf42c000",
        "bfdde000bfaba0003bb9a0003f99a000",
        "3ee63be1",
        "3e350946",
    ),
    ("L40S", "bfloat16"): (
        "be283f973ee53fd93e083f613f40bde2",
        "3e1040053df23dd7bfb0c01ebfb1bf1b",
        "3f46e287",
        "3de86530",
    ),
    ("L40S", "float16"): (
        "3683b785bc6a3d2035343749a68c3ec6",
        "b9b238cbb4a4bc48408ab32a34393702",
        "3f7a5e72",
        "3f39f899",
    ),
    ("L40S", "float8_e4m3fn"): (
        "27bf233e31b1a7992231a4ad28362fb84038b62238b7bdafbcaa393b3828bc8d",
        "39b1c1398d3e2cc2ab31b9bbb0213026b63f3c8db9262920a8b889bd2e382121",
        "3ee10250",
        "bf27e000",
    ),
    ("L40S", "float8_e5m2"): (
        "37b8b739373db13cb4b42bbbbdbab2baa3b5ba353938bb37b7bb323c363daec1",
        "b929b9b9b53fbc3dbfb9bcb63d3da9a5b024bc212dbc323c3cb7b83bbbb53938",
        "3f755f47",
        "3fd53000",
    ),
    ("L40S", "tf32"): (
        "be2860003f97a0003ee5e0003fd90000",
        "3e10e0004005e0003df2a0003dd78000",
        "3e99af8d",
        "403f2092",
    ),
    ("H100", "bfloat16"): (
        "bf88bfaabf083f4ebec8be82bfc43d43be1abf903ec53feebd3a3f3cbf5dbd23",
        "bf0a3fd03f55bf40bf323f6dbf293f823f86c00fbf95be963fbabe923cad3e9e",
        "3e675e17",
        "be80cfa6",
    ),
    ("H100", "float16"): (
        "b571bd62399c3ba43c98b717bd1ca3cfbcf43b5db4a94027bb363c633c5e3163",
        "351bbd1f9f9abdb03f913ac6a9cd2469399eb861bc803122bd61bdb2b5adbb0d",
        "3e2ed9a0",
        "3f2dd9de",
    ),
    ("H100", "float8_e4m3fn"): (
        "1bbd32bc26b12b1e3e3834b5b5aa3fb8af2bb28db638359e21ba9789ab26303e",
        "b62f3ab3b5a6b1b2b727adbac331a5bb07bc3227b238b8b0b0a628ae30bc2db1",
        "00000000",
        "3fe6ac00",
    ),
    ("H100", "float8_e5m2"): (
        "3cb8ba3939bbbabc3bbdb9bc3b39b4392ab23d382bbc24bbb23c3c31353cb8bd",
        "b9b63cbcaf37acbcbe3b3d2cb933bcb73ab93dbbb8bd27b8b83c3334353d383b",
        "00000000",
        "bf1b6800",
    ),
    ("H100", "tf32"): (
        "be2860003f97a0003ee5e0003fd90000",
        "3e10e0004005e0003df2a0003dd78000",
        "3ed64235",
        "4046b2e6",
    ),
    ("B200", "bfloat16"): (
        "3fb1bfa1bf8b3fbebe573fa0bf943f29bea7bd7ac0003ec0beaebf56bdf2beca",
        "bea1bf1d3d09bf013fb53f6fbf8dbe44bfcfbfec3fc43e713dc8bdeec01c3d4b",
        "3e34338e",
        "be8325da",
    ),
    ("B200", "float16"): (
        "b41128bc3c0a3b563b72b9962cf73475387333213b96b991b6e840eeb94fb235",
        "bfe73d7f3c6635da3a40398e3b1f374d3d32360b37a4bb52af28be23b9beb508",
        "3cf2986a",
        "3f9556ab",
    ),
    ("B200", "tf32"): (
        "bf3a60003ee98000bfe92000bf42c000",
        "bfdde000bfaba0003bb9a0003f99a000",
        "3f158f3f",
        "3e9f673f",
    ),
}

# bfloat16 a, b and a . b, from `torch.mm` on a Xeon with AMX. The true sum is 0, so the result is
# the accumulator's error.
AMX = (
    "bd20be96bfa5bd18bd983ea0bd083f0640b83da0be2ec16fbd303cc5be48beba"
    "bf5cbfb93c44bfafbecfbce2be413b5a3f5fc09abfbcbeed3ec1c1003e32bd64"
    "c0b83e2ebec1416fbb5a3d18bf5f3fa53d643e963d083fb941003d98409a3e41"
    "3d30bc443d203eedbcc5be323ce23f5c3fbc3fafbf063ebabea03e48bda03ecf",
    "41f83ed2bf5ac31dc0c0c11ac201c02e3f924102c13d40cb414e41c441e141d6"
    "41cdc2f8c2fb421241c54124c1adbf0141d5c2143f85bdc13fd5c1003f3b429f"
    "3f92c13d3fd540cbbf01c31d41d5bf5a429f3ed2c201c2f8c100c0c0c214c1ad"
    "414ec2fb41f8bdc141c43f3b412441cd3f854212c02e41d6c11a41e1410241c5",
    "b800",
)
