"""The asset registry's rules: events, bundles and chains. Nothing here talks to a service."""
