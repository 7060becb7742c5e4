"""The offline page that `view` writes. `dagre.min.js` lays out its graphs; see its licence."""
