site_name: kf_keras
site_dir: runs/site
theme: readthedocs
strict: true
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Regularization:
      [regularizing.md, examples.md, comparing.md, when-kf-helps.md, targets.md, own-training.md, keras-hub.md, several-devices.md, performance.md]
  - Reproducing the paper: [reproduction.md, own-experiments.md, paper-settings.md]
  - Kernel methods: [tables.md, kernel-methods.md, kernel-flows.md]
  - Two-sample tests: [two-sample-tests.md, calibration.md, searches.md, monitoring.md, column-types.md]
  - Reference: [api.md, reference.md, saving.md, data.md, troubleshooting.md]
  - Results:
      - results/paper.md
      - results/regularizers.md
      - results/training-speed.md
      - results/learned-kernels.md
      - results/kernel-methods.md
      - results/two-sample-tests.md
      - results/searches.md
  - Development: [architecture.md, contributing.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
