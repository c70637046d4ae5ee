description: TorchRec's own DLRM in a plain loop, on two ranks, at two widths. Run it in this folder.
command: [torchrun, --standalone, "--nproc-per-node={ranks}", torchrec_dlrm.py, "--width={width}", "--steps={steps}"]
repeats: 3
base: {ranks: 2, width: 256, steps: 50}
variants:
  narrow: {}
  wide: {width: 1024}
