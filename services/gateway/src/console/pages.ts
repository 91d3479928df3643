import { join } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';
import express, { type Express } from 'express';

const POLICY = [
  "default-src 'none'",
  "script-src 'self'",
  // The terminal writes its own style sheet.
  "style-src 'self' 'unsafe-inline'",
  // The desktop's pointer is a data URL.
  'img-src data:',
  "connect-src 'self'",
  "base-uri 'none'",
  "form-action 'none'",
  "frame-ancestors 'none'",
].join('; ');

/** The console's files hold no data, so they need no key. All that it shows does. */
export function servePages(app: Express): void {
  const headers = new Map([
    ['content-security-policy', POLICY],
    ['cross-origin-opener-policy', 'same-origin'],
    ['x-content-type-options', 'nosniff'],
    ['referrer-policy', 'no-referrer'],
  ]);
  const files = express.static(join(checkoutRoot(), 'dist/console'), {
    setHeaders: (response) => void response.setHeaders(headers),
  });
  app.use('/console', files);
  app.get('/', (request, response, next) => {
    if (request.get('accept')?.includes('text/html')) response.redirect('console/');
    else next();
  });
}
