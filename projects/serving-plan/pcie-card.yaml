# An imagined inference card. Put your own GPU's data sheet here.
name: pcie-card
like: h100                  # whose fitted constants it borrows
bf16_tflops: 400
fp8_tflops: 800
memory_tb_per_second: 1.6
memory_gb: 96
link_gb_per_second: 64
