# No trained weights are published: each config trains on the user's own images.
Collections:
  - Name: DSGA
    README: docs/dsga.md
  - Name: Mixed
    README: docs/openmmlab.md
  - Name: CDTAP
    README: docs/cdtap.md
Models:
  - {Name: grid_prompts, In Collection: DSGA, Config: configs/ablations/grid_prompts.py, Weights: null}
  - {Name: no_boundary, In Collection: DSGA, Config: configs/ablations/no_boundary.py, Weights: null}
  - {Name: no_graph, In Collection: DSGA, Config: configs/ablations/no_graph.py, Weights: null}
  - {Name: cdtap_no_augmentation, In Collection: CDTAP, Config: configs/cdtap/ablations/no_augmentation.py, Weights: null}
  - {Name: cdtap_no_cdtap, In Collection: CDTAP, Config: configs/cdtap/ablations/no_cdtap.py, Weights: null}
  - {Name: cdtap_no_fusion, In Collection: CDTAP, Config: configs/cdtap/ablations/no_fusion.py, Weights: null}
  - {Name: cdtap_resnet18, In Collection: CDTAP, Config: configs/cdtap/ablations/resnet18.py, Weights: null}
  - {Name: cdtap_benchmark, In Collection: CDTAP, Config: configs/cdtap/benchmark.py, Weights: null}
  - {Name: cdtap, In Collection: CDTAP, Config: configs/cdtap/cdtap.py, Weights: null}
  - {Name: cdtap_chest_xray_1shot, In Collection: CDTAP, Config: configs/cdtap/chest_xray_1shot.py, Weights: null}
  - {Name: cdtap_chest_xray_5shot, In Collection: CDTAP, Config: configs/cdtap/chest_xray_5shot.py, Weights: null}
  - {Name: cdtap_deepglobe_1shot, In Collection: CDTAP, Config: configs/cdtap/deepglobe_1shot.py, Weights: null}
  - {Name: cdtap_deepglobe_5shot, In Collection: CDTAP, Config: configs/cdtap/deepglobe_5shot.py, Weights: null}
  - {Name: cdtap_fss_1shot, In Collection: CDTAP, Config: configs/cdtap/fss_1shot.py, Weights: null}
  - {Name: cdtap_fss_5shot, In Collection: CDTAP, Config: configs/cdtap/fss_5shot.py, Weights: null}
  - {Name: cdtap_isic_1shot, In Collection: CDTAP, Config: configs/cdtap/isic_1shot.py, Weights: null}
  - {Name: cdtap_isic_5shot, In Collection: CDTAP, Config: configs/cdtap/isic_5shot.py, Weights: null}
  - {Name: cdtap_published_1024, In Collection: CDTAP, Config: configs/cdtap/published_1024.py, Weights: null}
  - {Name: cdtap_source_voc, In Collection: CDTAP, Config: configs/cdtap/source_voc.py, Weights: null}
  - {Name: cdtap_with_lora, In Collection: CDTAP, Config: configs/cdtap/with_lora.py, Weights: null}
  - {Name: dsga_lora, In Collection: DSGA, Config: configs/dsga_lora.py, Weights: null}
  - {Name: dsga_lora_chickpea_10shot, In Collection: DSGA, Config: configs/dsga_lora_chickpea_10shot.py, Weights: null}
  - {Name: ba, In Collection: DSGA, Config: configs/methods/ba.py, Weights: null}
  - {Name: ba_dsga, In Collection: DSGA, Config: configs/methods/ba_dsga.py, Weights: null}
  - {Name: ba_lora, In Collection: DSGA, Config: configs/methods/ba_lora.py, Weights: null}
  - {Name: bdl, In Collection: DSGA, Config: configs/methods/bdl.py, Weights: null}
  - {Name: blv_d, In Collection: DSGA, Config: configs/methods/blv_d.py, Weights: null}
  - {Name: blv_s, In Collection: DSGA, Config: configs/methods/blv_s.py, Weights: null}
  - {Name: decoder_only, In Collection: DSGA, Config: configs/methods/decoder_only.py, Weights: null}
  - {Name: dsga, In Collection: DSGA, Config: configs/methods/dsga.py, Weights: null}
  - {Name: lora, In Collection: DSGA, Config: configs/methods/lora.py, Weights: null}
  - {Name: original_sam, In Collection: DSGA, Config: configs/methods/original_sam.py, Weights: null}
  - {Name: vpt_d, In Collection: DSGA, Config: configs/methods/vpt_d.py, Weights: null}
  - {Name: vpt_s, In Collection: DSGA, Config: configs/methods/vpt_s.py, Weights: null}
  - {Name: solov2, In Collection: Mixed, Config: configs/mixed/solov2.py, Weights: null}
  - {Name: unet_combined_loss, In Collection: Mixed, Config: configs/mixed/unet_combined_loss.py, Weights: null}
  - {Name: upernet, In Collection: Mixed, Config: configs/mixed/upernet.py, Weights: null}
  - {Name: paper_ba, In Collection: DSGA, Config: configs/paper/ba.py, Weights: null}
  - {Name: paper_ba_dsga, In Collection: DSGA, Config: configs/paper/ba_dsga.py, Weights: null}
  - {Name: paper_ba_lora, In Collection: DSGA, Config: configs/paper/ba_lora.py, Weights: null}
  - {Name: paper_bdl, In Collection: DSGA, Config: configs/paper/bdl.py, Weights: null}
  - {Name: paper_blv_d, In Collection: DSGA, Config: configs/paper/blv_d.py, Weights: null}
  - {Name: paper_blv_s, In Collection: DSGA, Config: configs/paper/blv_s.py, Weights: null}
  - {Name: paper_decoder_only, In Collection: DSGA, Config: configs/paper/decoder_only.py, Weights: null}
  - {Name: paper_dsga, In Collection: DSGA, Config: configs/paper/dsga.py, Weights: null}
  - {Name: paper_dsga_lora, In Collection: DSGA, Config: configs/paper/dsga_lora.py, Weights: null}
  - {Name: paper_lora, In Collection: DSGA, Config: configs/paper/lora.py, Weights: null}
  - {Name: paper_original_sam, In Collection: DSGA, Config: configs/paper/original_sam.py, Weights: null}
  - {Name: paper_vpt_d, In Collection: DSGA, Config: configs/paper/vpt_d.py, Weights: null}
  - {Name: paper_vpt_s, In Collection: DSGA, Config: configs/paper/vpt_s.py, Weights: null}
